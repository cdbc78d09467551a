import json
import random
import shutil
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.chaos import faults
from tests.chaos.operators import SECRET
from tests.chaos.promises import OF_FEATURES, OF_LEDGER, OF_TASKS, TASKS
from tests.chaos.system import FEATURES, SHORT_TIMERS, System
from tests.ledger import checker
from tools.database_servers import PostgreSQL
from tools.redis_servers import TOPOLOGIES, RedisCluster

QUIET_FOR = 4
GIVE_UP_AFTER = 45
# Each flush sends the whole backlog again, so a run with no limit would mostly skip duplicates.
LONGEST_BACKLOG = 12_000
# What waits behind a stubborn event is backlog too, but only an operator can shrink it.
MOST_HELD = 3000


@dataclass
class Result:
    events: int
    faults: int
    recoveries: dict
    seconds: float
    violations: dict
    surprises: list
    logs: Path

    @property
    def clean(self):
        return not any(self.violations.values()) and not self.surprises


def _wait_until(system, condition, progress):
    """Until the condition has held for a while, or nothing has moved for a long one."""
    seen, moved_at, held_since = None, time.monotonic(), None
    while time.monotonic() - moved_at < GIVE_UP_AFTER + system.claim_after:
        if (now := progress()) != seen:
            seen, moved_at, held_since = now, time.monotonic(), None
        held_since = (held_since or time.monotonic()) if condition() else None
        if held_since and time.monotonic() - held_since >= QUIET_FOR:
            return
        system.run_for(0.5)


def _mend_and_replay(system):
    system.mended.touch()
    if system.count("streams_app_failedevent WHERE state = 'dead' AND cause LIKE 'Stubborn%'"):
        system.manage("stream_dlq", "replay", "--all", "--cause", "Stubborn", capture_output=True)


def _flow(system, events):
    """Let traffic run up to a share of the events, so that each fault strikes a busy system."""
    held = system.count("streams_app_failedevent WHERE state = 'waiting' AND \"group\" = 'mixed'")
    if held > MOST_HELD:
        _mend_and_replay(system)
    else:
        system.mended.unlink(missing_ok=True)
    deadline = time.monotonic() + GIVE_UP_AFTER
    while system.backlog() > LONGEST_BACKLOG and time.monotonic() < deadline:
        system.run_for(0.2)
    system.allow(events + 1000)
    deadline = time.monotonic() + GIVE_UP_AFTER
    while system.committed() < events and time.monotonic() < deadline:
        system.run_for(0.2)
    system.allow(max(events + 1000, system.committed() + 200))


def _recoveries(system):
    """What the app says that it did. A restore can take some of these counts with it."""
    counted = dict(system.rows("SELECT outcome, sum(count)::int FROM streams_app_tally GROUP BY 1"))
    return {
        "resent": counted.get("resent", 0),
        "rewinds": counted.get("rewind", 0),
        "not in the outbox": system.count("streams_app_failedevent WHERE cause = 'NotInOutbox'"),
    }


def _come_to_rest(system):
    """Mend and replay what is stubborn. Then stop the schedule, with all else, and finish up."""

    def is_idle():
        _mend_and_replay(system)
        return system.is_idle()

    _wait_until(system, is_idle, lambda: (system.committed(), system.last_effect()))
    system.stop_all()
    system.manage("stream_consume", "--burst", "-v0", capture_output=True)


def _judge(system):
    audit = json.loads(system.manage("stream_audit", "--json", capture_output=True).stdout)
    with system.postgres.connect("chaos") as database:
        found = Counter(checker.check(database, OF_LEDGER + OF_FEATURES + OF_TASKS, audit))
        found.update(checker.check_mirror(database))
        found.update(checker.check_ticks(database))
        found.update(checker.check_results(database, "default"))
        found["erased and still there"] = checker.count_mentions(database, SECRET)
    for key in (FEATURES, f"{FEATURES}:dlq", TASKS):
        entries = system.topology.holder_of(key).call("XRANGE", key, "-", "+")
        found["erased and still there"] += str(entries).count(SECRET)
    found["left in the PEL"] = system.positions()[0]
    # A repair would hide from the checker that something else had failed. One group is robbed.
    records = "streams_app_auditrecord JOIN streams_app_grouprecord ON identity = group_identity"
    query = f"SELECT coalesce(sum(repaired), 0)::int FROM {records} WHERE name <> 'projection'"
    return {**found, "left for the audit to repair": system.rows(query)[0][0]}


def run(
    *,
    events,
    fault_count,
    seed,
    topology="single",
    sabotage="",
    only=(),
    more_quick=0,
    timers=SHORT_TIMERS,
    say=lambda text: None,
):
    rng, started = random.Random(seed), time.monotonic()
    names = list(only) or faults.schedule(rng, fault_count, more_quick)
    folder = Path(tempfile.mkdtemp(prefix="streams-chaos-"))
    servers = RedisCluster(replicas=True) if topology == "cluster" else TOPOLOGIES[topology]()
    options = {"seed": seed, "partitions": 4 if topology == "cluster" else 1, "sabotage": sabotage}
    options["notes_signals"] = only_crashes = set(names) == {"crash in a backlog"}
    with (
        # A commit that did not wait for the disk would stay in memory, and be lost in a crash.
        PostgreSQL(
            "wal_keep_size=512MB", "wal_writer_delay=10s", "wal_writer_flush_after=1GB"
        ) as postgres,
        servers,
        System(postgres, servers, folder, timers=timers, **options) as system,
    ):
        for number, name in enumerate(names, 1):
            known = len(system.surprises)
            _flow(system, events * number // (len(names) + 1))
            seconds = time.monotonic() - started
            say(f"{number:4} {name:<22} at {system.committed():,} events, {seconds:.0f} s")
            faults.FAULTS[name](system, rng)
            system.run_for(rng.uniform(0.1, 0.8))
            for surprise in system.surprises[known:]:
                say(f"     {surprise}")
        _flow(system, events)
        system.allow(0)
        _come_to_rest(system)
        violations, recoveries, committed = _judge(system), _recoveries(system), system.committed()
        if any(violations.values()) and not sabotage:
            (folder / "database.sql").write_bytes(postgres.dump("chaos"))
    if only_crashes:
        violations["signalled twice"] = checker.signalled_twice(system.signals)
        # A rewind mends it, but only a checkpoint that was not on the disk needs one.
        violations["early checkpoints"] = recoveries["rewinds"]
    if committed < events:
        system.surprises.append(f"only {committed:,} events were committed")
    result = Result(
        committed,
        len(names),
        recoveries,
        time.monotonic() - started,
        violations,
        system.surprises,
        folder,
    )
    if result.clean or sabotage:
        shutil.rmtree(folder)
    return result
