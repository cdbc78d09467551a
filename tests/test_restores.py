"""The database goes back in time, and Redis does not."""

import signal
from contextlib import closing

import pytest
from django.db import DatabaseError, connections, transaction
from django.db.models import F

from streams_app import Stream
from streams_app.broker import Broker, GroupReader
from streams_app.core.declarations import registry
from streams_app.db import checkpoints
from streams_app.db.dialect import DedupRow
from streams_app.db.dialects import dialect_of
from streams_app.db.loans import borrow
from streams_app.db.pool import ConnectionPool
from streams_app.errors import GroupChanged
from streams_app.models import Checkpoint, DeadLetter, OutboxEvent, PartitionCursor
from streams_app.operations import payloads
from tests.world import DATABASE, on_postgres, publish_numbers
from tools.database_servers import PostgreSQL
from tools.processes import wait_for


def lost_numbers():
    return sorted(payloads.content("s", row.entry())["n"] for row in DeadLetter.objects.all())


@pytest.mark.parametrize("partitions", [1, 3])
@pytest.mark.parametrize("backlog", ["sent", "unsent"])
@pytest.mark.parametrize("redis_keeps", ["all", "the newest", "nothing"])
@pytest.mark.sampled(5)
def test_what_the_database_still_has_comes_first(world, partitions, backlog, redis_keeps):
    stream = world.declare(stream={"partitions": partitions})
    publish_numbers(stream, range(10), keys=5)
    world.burst()
    publish_numbers(stream, range(10, 60), keys=5)
    if backlog == "sent":
        world.relay()
    restore = world.back_up()
    publish_numbers(stream, range(100, 105), keys=5)
    world.burst()
    restore()
    for key in ["s"] if partitions == 1 else [f"s:{n}" for n in range(partitions)]:
        if redis_keeps != "all":
            world.redis(key).xtrim(key, maxlen=8 * (redis_keeps != "nothing"), approximate=False)
    assert not world.status()["healthy"]
    publish_numbers(stream, range(60, 70), keys=5)
    world.burst()
    world.assert_in_order(70)
    assert lost_numbers() == ([] if redis_keeps == "nothing" else list(range(100, 105)))
    assert "rewound" in world.problems()
    assert "Everything is accounted for" in world.command("stream_audit")


def test_a_rewind_that_redis_loses_is_made_again(world):
    stream = world.declare()
    publish_numbers(stream, range(10), keys=5)
    world.burst()
    publish_numbers(stream, range(10, 30), keys=5)
    world.relay()
    restore = world.back_up()
    world.burst()
    restore()
    before_the_rewind = world.redis().dump("s")
    world.command("stream_group", "adopt", "s", "g")  # It rewinds, and applies nothing.
    world.redis().restore("s", 0, before_the_rewind, replace=True)
    publish_numbers(stream, range(30, 40), keys=5)
    world.burst()
    world.assert_in_order(40)
    assert not DeadLetter.objects.exists()


def test_a_term_that_redis_loses_is_not_taken_for_a_restore(world):
    stream = world.declare()
    publish_numbers(stream, range(10), keys=5)
    world.burst()
    Checkpoint.objects.update(term=F("term") + 1, number=F("number") + 1)
    assert "behind" not in world.problems()
    publish_numbers(stream, range(10, 20), keys=5)
    world.burst()
    world.assert_in_order(20)
    assert "rewound" not in world.problems()


def test_an_entry_whose_row_is_gone_holds_no_key_and_can_be_replayed(world):
    stream = world.declare(options={"strict": True}, on_dead=True)
    world.burst()
    restore = world.back_up()
    publish_numbers(stream, [7])
    world.relay()
    restore()
    publish_numbers(stream, [0])
    world.burst()
    assert (world.effects(), world.effects("on_dead")) == ([0], [])
    assert "gone from the outbox" in DeadLetter.objects.get().error
    world.command("stream_dlq", "replay", "--all", "--out-of-order")
    world.burst()
    assert world.effects() == [0, 7]


def test_an_entry_whose_row_was_pruned_is_applied(world):
    world.configure(KEEP_OUTBOX=0)
    publish_numbers(world.declare(), range(3))
    wait_for(lambda: world.burst() or not OutboxEvent.objects.exists())
    world.declare(group="later")
    world.burst()
    assert (world.effects("later"), DeadLetter.objects.count()) == ([0, 1, 2], 0)


def test_a_group_on_another_database_catches_up_from_the_outbox(world):
    stream = world.declare(options={"using": "other"})
    publish_numbers(stream, range(5))
    world.burst()
    restore = world.back_up("other")
    publish_numbers(stream, range(5, 20))
    world.burst()
    world.redis().xtrim("s", maxlen=3, approximate=False)
    restore()
    world.burst()
    assert world.effects(using="other") == list(range(20))


def test_what_was_acknowledged_behind_a_pending_entry_comes_again(world):
    stream = world.declare()
    publish_numbers(stream, [0])
    world.burst()
    stream.publish("t", {"n": 1}, key="held by another worker")
    publish_numbers(stream, [2])
    world.relay()
    world.strand()
    world.burst()
    publish_numbers(stream, [3])
    world.relay()
    restore = world.back_up()
    world.burst()
    restore()
    publish_numbers(stream, [4])
    world.burst()
    world.assert_in_order(5)


def test_a_newer_backup_after_an_older_one(world):
    stream = world.declare()
    publish_numbers(stream, range(5))
    world.relay()
    older = world.back_up()
    for _ in range(3):
        world.burst()
        stream.publish("t", {"n": None}, key="to raise the checkpoint")
    publish_numbers(stream, [5])
    world.relay()
    newer = world.back_up()
    for restore in (older, newer):
        world.burst()
        restore()
    publish_numbers(stream, [6])
    world.burst()
    assert world.effects(key="k0") == list(range(7))


@pytest.mark.slow
def test_an_idle_worker_notices_by_itself(world):
    publish_numbers(world.declare(), range(5))
    world.relay()
    restore = world.back_up()
    world.background(relay=False)
    world.wait_for_effects(5)
    last = OutboxEvent.objects.latest("id").position
    wait_for(lambda: not world.pending() and Checkpoint.objects.filter(through__gte=last))
    restore()
    world.wait_for_effects(5)
    world.assert_in_order(5)


def test_nothing_is_confirmed_or_pruned_before_the_rewind(world):
    publish_numbers(world.declare(), range(5))
    world.relay()
    restore = world.back_up()
    world.burst()
    restore()
    world.configure(KEEP_OUTBOX=0)
    world.relay()
    assert (PartitionCursor.objects.get().acked_through, OutboxEvent.objects.count()) == (0, 5)
    assert world.status()["streams"]["s"]["groups"]["g"]["backlog"] == 5


@on_postgres
@pytest.mark.slow
def test_a_failover_under_a_worker_in_the_middle_of_a_round(world):
    """The replica has the events, but none of their effects."""
    world.declare()
    latch = world.latch()
    with PostgreSQL() as primary:
        databases = {"default": primary.create("shop")}

        def ask(sql):
            with primary.connect("shop") as database:
                return database.execute(sql).fetchall()

        def effects():
            return [n for (n,) in ask("SELECT n FROM probe_effect ORDER BY id")]

        events = [{"type": "t", "key": "k", "data": {"n": n}} for n in range(8)]
        events[6]["data"] |= latch.data
        publish = f"from streams_app import Stream; Stream('s').publish_many({events})"
        for command in (["migrate", "--run-syncdb"], ["shell", "-c", publish]):
            assert world.spawn(*command, DATABASES=databases).wait() == 0
        replica = primary.back_up(replica=True)
        worker = world.worker(DATABASES=databases)
        latch.entered()
        worker.signal_all(signal.SIGSTOP)
        assert effects() == list(range(6))
        primary.replace_with(replica)
        primary.ask("SELECT pg_promote()")
        latch.open()
        worker.signal_all(signal.SIGCONT)
        wait_for(lambda: len(effects()) >= 8, worker.log, 60)
        assert (effects(), worker.stop()) == (list(range(8)), 0)


def test_no_checkpoint_is_made_on_another_server_or_an_older_state(world):
    publish_numbers(world.declare(), [0])
    world.burst()
    (seen,) = checkpoints.read(registry.groups()[0], [-1]).values()
    for other in (
        seen._replace(server=seen.server + 1),
        seen._replace(number=seen.number + 1),
        seen._replace(term=1),
    ):
        assert checkpoints.commit("default", [other]) is None
    assert checkpoints.commit("default", [seen])[-1].number == seen.number + 1


def test_an_acknowledgement_from_an_earlier_term_is_refused(world):
    publish_numbers(world.declare(), [0])
    world.burst()
    publish_numbers(Stream("s"), [1])
    world.relay()
    ids, note = world.strand(), world.state().note_of("g")
    with Broker() as broker, pytest.raises(GroupChanged):
        reader = GroupReader(broker, registry.options_of("s"), "g", "gone")
        reader.acknowledge(-1, ids, note._replace(term=note.term - 1))
    assert len(world.pending()) == 1


@pytest.mark.skipif(DATABASE != "pgbouncer", reason="needs a pooler")
@pytest.mark.parametrize("count", [1, 2])
def test_a_pooler_cannot_hide_a_change_of_server_between_two_events(world, database_server, count):
    def apply(first):
        ids = range(first, first + count)
        rows = [DedupRow(n, n, n, True, "t", "b", "e", 1, n, "", 1) for n in ids]
        with transaction.atomic():
            own = connections["default"]
            return dialect_of(own).insert_dedup(own, rows, ("s", "g", 0), 10)

    with closing(ConnectionPool()) as pool, borrow(pool, "default"):
        assert apply(0)
        database_server.postgres.stop()
        database_server.postgres.start()
        with pytest.raises(DatabaseError, match="the server has changed"):
            apply(10)


@pytest.mark.parametrize(("before", "after"), [(1, 2), (3, 2), (2, 4), (3, 1)])
@pytest.mark.sampled(3)
def test_a_restore_to_before_a_change_of_partitions_keeps_order(world, before, after):
    stream = world.declare(stream={"partitions": before})
    world.burst()
    publish_numbers(stream, range(20), keys=10)
    world.relay()
    world.forget_declarations()
    stream = world.declare(stream={"partitions": after})
    world.command("migrate", "-v0")
    publish_numbers(stream, range(20, 40), keys=10)
    restore = world.back_up()
    world.burst()
    restore()
    world.burst()
    world.assert_in_order(40)
