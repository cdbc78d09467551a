"""Write the second format's recording: `pytest tests/upgrade/record.py` on commit ec0b3c2.

The first format's has only what `_store_every_state` leaves. Each event's `n` says what state it
is left in; `tests/test_upgrade.py` lists them.
"""

import json
import sys
from datetime import UTC, datetime

from django.db import connection

from streams_app.models import DeadLetter, FailedEvent, Lease
from streams_app.operations import dead_letters
from tests.upgrade import scenario
from tests.world import ROOT

FOREIGN = {"specversion": "1.0", "source": "billing", "type": "t"}


def _foreign(world, n, **data):
    fields = {**FOREIGN, "id": f"e{n}", "subject": f"k{n}", "data": json.dumps({"n": n, **data})}
    world.redis().xadd("s", fields)


def _flat(world, n, **fields):
    world.redis("flat").xadd("flat", {"id": n, "user": f"u{n}", "n": n, **fields})


def _store_every_state(world):
    stream = scenario.declare(world)
    stream.publish("t", {"n": 1}, business_id="processed")
    stream.publish("t", {"n": 2})
    stream.publish("once", {"n": 3, "order": "A"})
    _foreign(world, 4)
    _flat(world, 5)
    stream.publish("t", {"n": 10, "fails": 1}, key="retrying")
    stream.publish("t", {"n": 11}, key="retrying")
    stream.publish("t", {"n": 12}, key="retrying")
    _foreign(world, 13, fails=1)
    _flat(world, 14, fails=1)
    stream.publish("t", {"n": 15, "fails": 1}, key="claimed")
    for n, name in enumerate(["dead", "edited", "discarded", "resolved"], 20):
        stream.publish("fragile", {"n": n, "fails": 1}, business_id=name)
    stream.publish("t", {"n": 24}, business_id="processed")
    world.redis().xadd("s", {"junk": b"\xff\x00"})
    world.burst()

    dead_letters.edit_and_replay(DeadLetter.objects.get(business_id="resolved"), '{"n": 23}', "a")
    world.burst()
    dead_letters.edit_and_replay(DeadLetter.objects.get(business_id="edited"), '{"n": 21}', "a")
    world.command("stream_dlq", "discard", "--all", "--business-id", "discarded")
    # As a worker leaves it that dies during the second attempt.
    FailedEvent.objects.filter(key="claimed").update(attempts=2, run="shared", owner="gone")

    stream.publish("t", {"n": 30}, key="queue")
    world.relay()
    _foreign(world, 31)
    _flat(world, 32)
    world.strand(2)
    world.strand(key="flat")
    stream.publish("t", {"n": 40}, key="queue")
    world.relay()
    _foreign(world, 41)
    _flat(world, 42)
    stream.publish("t", {"n": 50}, key="queue")
    stream.publish("t", {"n": 51}, at=datetime(2100, 1, 1, tzinfo=UTC))
    stream.publish("t", {"n": 52}, business_id="cancelled", delay=3600)
    stream.cancel("t", "cancelled")


def _store_gated_states(world):
    stream = scenario.declare_gated(world)

    def publish(event_type, n, key, tenant=None, **data):
        stream.publish(event_type, {"n": n, **data}, key=key, headers={"tenant": tenant})

    publish("t", 100, "reapplied")
    publish("t", 101, "reapplied")
    world.burst()
    until = datetime.now(UTC).isoformat()
    publish("unwanted", 102, "skipped")
    publish("t", 103, "skipped")
    publish("t", 104, "erased")
    for n in (110, 111, 112):
        publish("rated", n, "rated")
        publish("debounced", n + 10, "debounced")
    publish("snoozed", 130, "snoozed")
    publish("t", 131, "snoozed")
    for n in range(140, 152):
        publish("down", n, f"down {n}")
    publish("rejected", 160, "overtaken")
    publish("t", 161, "overtaken")
    publish("t", 162, "rejected")
    publish("rejected", 163, "rejected")
    publish("rejected", 164, "replayed", "acme")
    publish("t", 170, "shared", "acme", fails=1)
    publish("t", 171, "shared", "zenith", fails=1)
    publish("t", 172, "shared", "acme")
    publish("fragile", 180, "held", "acme", fails=1)
    publish("t", 181, "held", "acme")
    world.burst()
    world.command("stream_erase", "--key", "erased")
    world.command("stream_dlq", "replay", "--all", "--key", "replayed")
    world.command("stream_replay", "gated", "h", "--since", "1h", "--until", until, "--reapply")
    publish("t", 173, "shared", "acme")
    publish("t", 182, "held", "acme")
    world.relay()
    world.strand(group="h", key="gated")
    publish("t", 174, "shared", "zenith")


def _tables():
    tables = {}
    with connection.cursor() as cursor:
        for table in connection.introspection.table_names():
            if table.startswith("streams_app_"):
                cursor.execute(f"SELECT * FROM {table} ORDER BY id")
                names = [column[0] for column in cursor.description]
                rows = cursor.fetchall()
                constraints = connection.introspection.get_constraints(cursor, table).values()
                tables[table] = {
                    "columns": names,
                    "indexes": sorted(
                        [c["columns"], c["unique"]] for c in constraints if not c["check"]
                    ),
                    "rows": rows,
                }
    return tables


def _stream(world, key):
    entries = [
        [entry_id.decode(), [p.decode("latin-1") for pair in fields.items() for p in pair]]
        for entry_id, fields in world.redis(key).xrange(key)
    ]
    groups = {
        name: {
            "last_delivered": state.last_delivered,
            "note": state.note and [state.note.term, state.note.number],
            "pending": [row["message_id"].decode() for row in world.pending(name, key)],
        }
        for name, state in world.state(key).groups.items()
    }
    return {"entries": entries, "groups": groups}


def test_record(world, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "host")
    monkeypatch.setattr("getpass.getuser", lambda: "operator")
    _store_gated_states(world)
    world.forget_declarations()  # So that the workers below leave that stream as it is.
    _store_every_state(world)
    Lease.objects.update(machine="")
    assert sorted(world.effects()) == [1, 2, 3, 4, 5, 23]
    streams = {key: _stream(world, key) for key in ("s", "s:dlq", "flat", "gated", "gated:dlq")}
    text = json.dumps({"tables": _tables(), "streams": streams}, indent=1)
    for folder in (ROOT, sys.base_prefix):
        text = text.replace(f"{folder}/", "")
    scenario.recording(2).write_text(text + "\n")
