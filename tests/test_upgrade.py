"""What release 0.1.0 stored, in every state, opens under this code."""

import pytest
from django.core.management.color import no_style
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from streams_app.models import DeadLetter, ScheduledEvent, StoredEvent
from tests.upgrade import scenario
from tests.world import on_postgres

# The events, by the `n` in their data. Our own come first, then foreign and flat entries.
RETRYING, BEHIND_A_RETRY, CLAIMED = [10, 13, 14], [11, 12], [15]
EDITED, PENDING, SENT, UNSENT = [21], [30, 31, 32], [40, 41, 42], [50]
OWED = sorted(RETRYING + BEHIND_A_RETRY + CLAIMED + EDITED + PENDING + SENT + UNSENT)
SCHEDULED, CONFLICT = 51, 24


def load_tables(tables):
    quote = connection.ops.quote_name
    old_models = MigrationLoader(connection).project_state(("streams_app", "0001_initial")).apps
    with connection.cursor() as cursor:
        for name, table in tables.items():
            columns, marks = map(quote, table["columns"]), ["%s"] * len(table["columns"])
            cursor.execute(f"DELETE FROM {name}")
            cursor.executemany(
                f"INSERT INTO {name} ({', '.join(columns)}) VALUES ({', '.join(marks)})",
                table["rows"],
            )
        stored = [model for model in old_models.get_models() if model._meta.db_table in tables]
        for statement in connection.ops.sequence_reset_sql(no_style(), stored):
            cursor.execute(statement)


def load_stream(client, key, stream):
    for entry_id, fields in stream["entries"]:
        client.execute_command("XADD", key, entry_id, *(part.encode("latin-1") for part in fields))
    for name, group in stream["groups"].items():
        client.xgroup_create(key, name, group["last_delivered"])
        if group["pending"]:
            client.xclaim(key, name, "gone", 0, group["pending"], time=1, retrycount=1, force=True)


@pytest.fixture
def first_migration(world):
    world.command("migrate", "streams_app", "0001", "-v0")
    yield
    world.command("migrate", "-v0")


@pytest.fixture
def upgraded(world, first_migration):
    recording = scenario.load(1)
    load_tables(recording["tables"])
    for key, stream in recording["streams"].items():
        load_stream(world.redis(key), key, stream)
    stream = scenario.declare(world)
    world.command("migrate", "-v0")
    StoredEvent.objects.exclude(due_at=None).update(due_at=0)
    return stream


@on_postgres
def test_the_first_migration_builds_the_released_tables(first_migration):
    with connection.cursor() as cursor:
        for name, table in scenario.load(1)["tables"].items():
            columns = connection.introspection.get_table_description(cursor, name)
            constraints = connection.introspection.get_constraints(cursor, name).values()
            indexes = [[c["columns"], c["unique"]] for c in constraints if not c["check"]]
            assert {column.name for column in columns} == set(table["columns"])
            assert sorted(indexes) == table["indexes"]


def test_the_models_match_the_migrations(world):
    assert "No changes" in world.command("makemigrations", "streams_app", "--check", "--dry-run")


@pytest.mark.parametrize("then", ["nothing", "the groups are destroyed"])
def test_all_that_was_owed_is_applied_once_and_in_order(world, upgraded, then):
    if then != "nothing":
        for key in ("s", "flat"):
            world.redis(key).xgroup_destroy(key, "g")
    world.burst()
    assert sorted(world.effects()) == OWED
    assert world.effects(key="retrying") == [10, 11, 12]
    assert world.effects(key="queue") == [30, 40, 50]
    assert world.effects(column="attempt", n__in=RETRYING + CLAIMED) == [2] * 4
    assert world.pending() == world.pending(key="flat") == []
    assert dict(StoredEvent.objects.values_list("business_id", "state")) == {
        "dead": "dead",
        "processed": "dead",
        "": "dead",
        "edited": "resolved",
        "resolved": "resolved",
        "discarded": "discarded",
    }


def test_what_was_applied_is_remembered(world, upgraded):
    upgraded.publish("t", {"n": 1}, business_id="processed")
    upgraded.publish("once", {"n": 99, "order": "A"})
    foreign = {"specversion": "1.0", "source": "billing", "type": "t", "subject": "k4"}
    world.redis().xadd("s", {**foreign, "id": "e4", "data": '{"n":4}'})
    world.redis("flat").xadd("flat", {"id": 5, "user": "u5", "n": 5})
    world.burst()
    assert (sorted(world.effects()), DeadLetter.objects.count()) == (OWED, 3)


def test_the_outbox_still_covers_a_flush(world, upgraded):
    world.flush()
    world.burst()
    assert world.effects(key="queue") == [30, 40, 50]


def test_dead_letters_and_scheduled_events_can_still_be_acted_on(world, upgraded):
    exported = world.command("stream_dlq", "export")
    assert "ValueError: failure 1" in exported
    assert r'"junk": "\udcff\u0000"' in exported
    world.command("stream_dlq", "replay", "--all", "--cause", "Conflict")
    assert ScheduledEvent.objects.update(position=0) == 1
    world.burst()
    assert sorted(world.effects()) == sorted([*OWED, CONFLICT, SCHEDULED])
