"""A worker's database connections are bounded and borrowed."""

import os

import pytest
from django.db import connection

from streams_app.models import Lease, OutboxEvent
from tests.probe.models import Effect
from tests.world import on_postgres, publish_numbers
from tools.processes import wait_for

pytestmark = on_postgres


def databases(**changes):
    options = {"application_name": "worker", **changes.pop("OPTIONS", {})}
    return {"default": {**connection.settings_dict, "OPTIONS": options, **changes}}


def run_sql(*statements):
    with connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)
        return cursor.fetchone() if cursor.description else None


def connections_open():
    return run_sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'worker'")[0]


@pytest.mark.slow
def test_120_groups_are_served_on_ten_connections(world):
    for number in range(40):
        streams = [world.declare(f"s{number}", group) for group in "abc"]
        publish_numbers(streams[0], range(5))
    world.worker(DATABASES=databases())
    seen = set()
    wait_for(lambda: seen.add(connections_open()) or Effect.objects.count() == 600, seconds=60)
    assert 3 <= max(seen) <= 10


@pytest.mark.skipif("TEST_PSYCOPG2" in os.environ, reason="Django's pool needs psycopg 3")
@pytest.mark.parametrize("pool", [True, {"min_size": 1, "max_size": 1}])
@pytest.mark.slow
def test_djangos_pool_starves_no_group(world, pool):
    latch = world.latch()
    for group in "abcdef":
        stream = world.declare(group=group)
    stream.publish("t", latch.data)
    loading = world.at_import("from django.db import connection; connection.ensure_connection()")
    world.worker(DATABASES=databases(OPTIONS={"pool": pool}), environment=loading)
    latch.entered(6)
    latch.open()
    wait_for(lambda: Effect.objects.count() == 6)
    assert connections_open() <= 10


@pytest.mark.slow
def test_busy_groups_take_turns_and_starve_neither_relay_nor_heartbeat(world):
    world.configure(CLAIM_AFTER=1)
    latch = world.latch()
    for group in "abc":
        stream = world.declare(group=group)
    publish_numbers(stream, [0], **latch.data)
    worker = world.worker("--connections", 3, "--name", "w", DATABASES=databases())
    latch.entered()
    publish_numbers(stream, range(1, 10))
    wait_for(lambda: not OutboxEvent.objects.filter(state=OutboxEvent.State.UNSENT))
    renewals = set()
    wait_for(
        lambda: renewals.add(Lease.objects.get(name="worker:w").expires_at) or len(renewals) > 3
    )
    worker.logged("Raise --connections")
    assert (latch.calls, connections_open()) == (1, 3)
    latch.open()
    for group in "abc":
        world.wait_for_effects(10, group)
        assert (world.effects(group), world.effects(group, attempt__gt=1)) == (list(range(10)), [])


@pytest.mark.parametrize(
    ("missing", "table"),
    [("INSERT", "processedevent"), ("UPDATE", "outboxevent"), ("ALL", "lease")],
)
@pytest.mark.sampled(3)
def test_a_missing_grant_is_named_and_loses_nothing(world, missing, table):
    role = f"no_{missing}_{table}".lower()
    run_sql(
        f"CREATE ROLE {role} LOGIN",
        f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}",
        f"REVOKE {missing} ON streams_app_{table} FROM {role}",
    )
    publish_numbers(world.declare(max_attempts=1), range(3))
    worker = world.worker(DATABASES=databases(USER=role))
    assert worker.wait() == 1
    assert f"permission denied for table streams_app_{table}. Run" in worker.log
    assert "Traceback" not in worker.log
    world.configure(CLAIM_AFTER=1)
    world.burst()
    assert world.effects() == [0, 1, 2]


def test_a_concurrency_that_the_connections_cannot_serve_is_named_at_start_up(world):
    world.declare(group="waits", options={"concurrency": 500}, atomic=False)
    world.declare(options={"concurrency": 20})
    worker = world.worker().logged("serves")
    assert worker.log.count("has a concurrency") == 1
    assert "Group s/g has a concurrency of 20, but at most 8" in worker.log
    assert "Pass --connections 22" in worker.log


def test_a_worker_leaves_room_on_a_server_that_is_too_small_for_it(world):
    run_sql(
        "CREATE ROLE few_connections LOGIN CONNECTION LIMIT 15",
        "GRANT ALL ON ALL TABLES IN SCHEMA public TO few_connections",
    )
    stream, latch = world.declare(), world.latch()
    publish_numbers(stream, range(300), keys=300, **latch.data)
    worker = world.worker("--threads", 256, DATABASES=databases(USER="few_connections"))
    latch.entered(9)
    assert "at most 9 of its handlers" in worker.log and "raise its max_connections" in worker.log
    publish_numbers(stream, [300])
    wait_for(lambda: not OutboxEvent.objects.filter(state=OutboxEvent.State.UNSENT))
    assert connections_open() == 11
    latch.open()
    world.wait_for_effects(301)
    assert "is waiting" not in worker.log


@pytest.mark.slow
def test_idle_groups_leave_the_database_alone(world):
    """For a few heartbeats none of them wakes, and then an event wakes its own."""
    world.configure(CLAIM_AFTER=2, HOUSEKEEPING_EVERY=3600)
    for number in range(60):
        world.declare(f"s{number}")
    publish_numbers(world.declare(), [0])
    worker = world.background(name="w", relay=False).worker
    wait_for(
        lambda: all(
            consumer._poll_at and not consumer.orders.has_stored for consumer in worker.consumers
        )
    )

    def passes_during(heartbeats):
        before, seen = [consumer._passed_at for consumer in worker.consumers], set()
        wait_for(
            lambda: (
                seen.add(Lease.objects.get(name="worker:w").expires_at) or len(seen) > heartbeats
            )
        )
        return sum(c._passed_at != at for c, at in zip(worker.consumers, before, strict=True))

    wait_for(lambda: passes_during(3) == 0)
    world.relay()
    world.wait_for_effects(1)
