"""What each released format holds, in every state, opens under this code."""

from datetime import UTC, datetime

import pytest
from django.contrib.auth.models import Permission
from django.core.management.color import no_style
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from streams_app.core.notes import RedisCheckpoint
from streams_app.db import identity
from streams_app.models import DeadLetter, HandlerState, ScheduledEvent, StoredEvent
from tests.upgrade import scenario
from tests.world import on_postgres

# The events, by the `n` in their data. Our own come first, then foreign and flat entries.
RETRYING, BEHIND_A_RETRY, CLAIMED = [10, 13, 14], [11, 12], [15]
EDITED, PENDING, SENT, UNSENT = [21], [30, 31, 32], [40, 41, 42], [50]
OWED = sorted(RETRYING + BEHIND_A_RETRY + CLAIMED + EDITED + PENDING + SENT + UNSENT)
SCHEDULED, CONFLICT = 51, 24


def load_tables(tables, migration):
    quote = connection.ops.quote_name
    old_models = MigrationLoader(connection).project_state(("streams_app", migration)).apps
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
        if note := group.get("note"):  # It names the database, which is this one now.
            own = RedisCheckpoint(identity.owner_of("default"), *note)
            client.xgroup_createconsumer(key, name, str(own))
        if group["pending"]:
            client.xclaim(key, name, "gone", 0, group["pending"], time=1, retrycount=1, force=True)


@pytest.fixture(params=scenario.LAST_MIGRATION)
def format_version(request):
    return request.param


@pytest.fixture
def old_tables(world, format_version):
    world.command("migrate", "streams_app", scenario.LAST_MIGRATION[format_version], "-v0")
    yield
    world.command("migrate", "-v0")


@pytest.fixture
def recorded(world, format_version, old_tables):
    recording = scenario.load(format_version)
    load_tables(recording["tables"], scenario.LAST_MIGRATION[format_version])
    for key, stream in recording["streams"].items():
        load_stream(world.redis(key), key, stream)


def let_time_pass():
    StoredEvent.objects.filter(due_at__lt=datetime(9000, 1, 1, tzinfo=UTC)).update(due_at=0)


@pytest.fixture
def upgraded(world, recorded):
    stream = scenario.declare(world)
    world.command("migrate", "-v0")
    let_time_pass()
    return stream


@on_postgres
def test_the_released_migrations_build_the_released_tables(old_tables, format_version):
    with connection.cursor() as cursor:
        for name, table in scenario.load(format_version)["tables"].items():
            columns = connection.introspection.get_table_description(cursor, name)
            constraints = connection.introspection.get_constraints(cursor, name).values()
            indexes = [[c["columns"], c["unique"]] for c in constraints if not c["check"]]
            assert {column.name for column in columns} == set(table["columns"])
            assert sorted(indexes) == table["indexes"]


@on_postgres
@pytest.mark.parametrize("format_version", [2])
def test_autovacuum_is_set_except_where_the_user_has(world, old_tables):
    cursor = connection.cursor()
    cursor.execute(
        "ALTER TABLE streams_app_outboxevent RESET (autovacuum_vacuum_scale_factor), "
        "SET (autovacuum_vacuum_cost_limit = 77)"
    )
    world.command("migrate", "streams_app", "-v0")
    cursor.execute("SELECT reloptions FROM pg_class WHERE relname = 'streams_app_outboxevent'")
    options = dict(option.split("=") for option in cursor.fetchone()[0])
    assert options["autovacuum_vacuum_cost_limit"] == "77"
    assert options["autovacuum_vacuum_scale_factor"] == "0.05"


@on_postgres
@pytest.mark.parametrize("format_version", [2])
@pytest.mark.parametrize("is_supabase", [True, False])
def test_supabases_public_roles_lose_their_grants(world, old_tables, is_supabase):
    cursor = connection.cursor()
    roles = ["anon", "authenticated", *["supabase_admin"] * is_supabase]
    cursor.execute("; ".join(f"CREATE ROLE {role}" for role in roles))
    try:
        cursor.execute("GRANT ALL ON ALL TABLES IN SCHEMA public TO anon, authenticated")
        cursor.execute("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO anon, authenticated")
        world.command("migrate", "streams_app", "-v0")
        cursor.execute(
            "SELECT DISTINCT starts_with(table_name, 'streams_app_') "
            "FROM information_schema.role_table_grants WHERE grantee IN ('anon', 'authenticated')"
        )
        assert sorted(cursor.fetchall()) == ([(False,)] if is_supabase else [(False,), (True,)])
    finally:
        cursor.execute(f"DROP OWNED BY {', '.join(roles)}; DROP ROLE {', '.join(roles)}")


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
    assert dict(StoredEvent.objects.filter(group="g").values_list("business_id", "state")) == {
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
    assert (sorted(world.effects()), DeadLetter.objects.filter(group="g").count()) == (OWED, 3)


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


@pytest.mark.parametrize("format_version", [2])
@pytest.mark.parametrize("keys_per_tenant", [False, True])
def test_gated_events_and_tenants_go_on_in_order(world, recorded, monkeypatch, keys_per_tenant):
    monkeypatch.setenv("TEST_MENDED", "1")
    world.declare("gated", "slow", stream={"keys_per_tenant": keys_per_tenant})
    options = {"rate": "1000/s", "debounce": 0.001, "types": ["t", "unwanted"]}
    scenario.declare_gated(world, **options, keys_per_tenant=keys_per_tenant)
    world.command("migrate", "-v0")
    let_time_pass()
    HandlerState.objects.update(next_probe_at=0)
    world.redis("gated").xgroup_destroy("gated", "h")  # So that it meets what it skipped again.
    world.burst("--group", "h")
    assert world.effects("h", key="held") == []
    assert "Left 1." in world.command(
        "stream_dlq", "replay", "--all", "--cause", "Reject", "--group", "h"
    )
    world.command("stream_dlq", "discard", "--all", "--key", "held")
    world.burst("--group", "h")
    by_key = {}
    for key, n in zip(world.effects("h", "key"), world.effects("h"), strict=True):
        by_key.setdefault(key.split()[0], []).append(n)
    shared = by_key.pop("shared")
    assert sorted(by_key.pop("down")) == list(range(140, 152))
    assert by_key == {
        "reapplied": [100, 101],
        "rated": [111, 112],
        "debounced": [122],
        "snoozed": [130, 131],
        "rejected": [163],
        "replayed": [164],
        "held": [181, 182],
    }
    for tenants_own in ([170, 172, 173], [171, 174]):
        assert [n for n in shared if n in tenants_own] == tenants_own
    assert keys_per_tenant or shared == list(range(170, 175))
    assert "Everything is accounted for" in world.command("stream_audit")


def test_the_permissions_keep_their_names(world):
    own = Permission.objects.filter(content_type__app_label="streams_app")
    found = set(own.values_list("content_type__model", "codename"))
    assert {("failedevent", "run_failedevent"), ("deadletter", "replay_deadletter")} <= found
    assert not any("storedevent" in name for pair in found for name in pair)
