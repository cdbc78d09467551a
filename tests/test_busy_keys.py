"""A busy key delays no other key, and costs little while it waits."""

import threading
from itertools import pairwise

import pytest
from django.db import OperationalError
from django.db.backends.signals import connection_created

from streams_app import Stream
from streams_app.consumer import consumer, pacing
from streams_app.consumer.stored import queues
from streams_app.consumer.stream import aside, in_flight, intake
from streams_app.models import DeadLetter, ProcessedEvent, StoredEvent
from tests.probe.models import Effect
from tests.world import on_postgres, publish_numbers, several_writers
from tools.processes import wait_for


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(in_flight, "MOST_ENTRIES", 20)


@pytest.mark.parametrize(("workers", "hot_keys"), [(1, 1), (2, 1), (1, 3)])
@pytest.mark.slow
def test_a_cold_key_passes_4000_slow_events_of_hot_ones(world, workers, hot_keys):
    stream = world.declare(function="take_20_ms")
    publish_numbers(stream, range(4000), keys=hot_keys)
    stream.publish("t", {"n": -1}, key="cold")
    world.relay()
    for _ in range(workers):
        world.background()
    wait_for(Effect.objects.filter(key="cold").exists)
    world.stop_all()
    assert world.effects().index(-1) < 500
    for key in range(hot_keys):
        applied = world.effects(key=f"k{key}")
        assert applied == list(range(key, 4000, hot_keys))[: len(applied)]


@several_writers
@pytest.mark.parametrize("handler", [{}, {"atomic": False}, {"batch": 3}])
@pytest.mark.sampled(3)
@pytest.mark.slow
def test_a_backlog_is_stored_behind_a_long_handler_which_still_runs_once(
    world, little_room, handler
):
    stream, latch = world.declare(**handler), world.latch()
    publish_numbers(stream, [0], **latch.data)
    world.background()
    latch.entered()
    publish_numbers(stream, range(1, 100))
    stream.publish("t", {"n": 100}, key="cold")
    world.background()
    wait_for(lambda: 100 in world.effects())
    wait_for(lambda: len(world.pending()) <= 21)
    latch.open()
    world.wait_for_effects(101)
    world.assert_in_order(101)
    wait_for(lambda: not StoredEvent.objects.exists())
    assert latch.calls == 1


@several_writers
def test_a_long_handler_that_fails_after_it_was_copied_uses_its_attempt(world, little_room):
    stream, latch = world.declare(max_attempts=1, options={"strict": False}), world.latch()
    publish_numbers(stream, [-1], fails=1, **latch.data)
    world.background()
    latch.entered()
    publish_numbers(stream, range(50))
    world.background()
    wait_for(lambda: StoredEvent.objects.count() > 20)
    latch.open()
    world.wait_for_effects(50)
    assert (world.effects(), latch.calls, DeadLetter.objects.count()) == (list(range(50)), 1, 1)


@pytest.mark.slow
def test_a_backlog_is_stored_behind_a_dead_workers_entries(world, little_room):
    stream = world.declare()
    publish_numbers(stream, range(200), keys=40)
    stream.publish("t", {"n": 200}, key="cold")
    world.relay()
    stranded = world.strand(40)
    world.background()
    world.wait_for_effects(1)
    assert world.effects() == [200]
    world.redis().xclaim("s", "g", "gone", 0, stranded, idle=10**6, justid=True)
    world.wait_for_effects(201)
    world.assert_in_order(201)


def test_a_long_key_queue_is_searched_in_slices_to_its_end(world, monkeypatch):
    stream = world.declare(backoff=[3600], options={"breaker": False})
    publish_numbers(stream, [-1], fails=1)
    publish_numbers(stream, range(30))
    stream.publish("t", {"n": 30, "fails": 1}, key="stranded")
    world.burst()
    StoredEvent.objects.filter(key="stranded").update(due_at=None)
    monkeypatch.setattr(queues, "ROWS_PER_STATEMENT", 10)
    monkeypatch.setattr(consumer, "SWEEP_FOR", 0)
    monkeypatch.setattr(consumer, "SWEEP_PAUSE", 0)
    assert queues.promote_stranded("default", "s", "g", 0, deadline=0)
    assert StoredEvent.objects.get(key="stranded").due_at is None
    world.background()
    world.wait_for_effects(1)
    assert world.effects() == [30]


@several_writers
def test_stored_events_of_other_keys_do_not_wait_behind_a_long_handler(world):
    stream, latch = world.declare(backoff=[3600], options={"breaker": False}), world.latch()
    publish_numbers(stream, range(10), keys=10, fails=1)
    publish_numbers(stream, [10], keys=10, **latch.data)
    publish_numbers(stream, range(11, 60), keys=10)
    world.burst()
    StoredEvent.objects.filter(attempts=1).update(due_at=0)
    world.background()
    latch.entered()
    world.background()
    world.wait_for_effects(55)
    latch.open()
    world.wait_for_effects(60)
    world.assert_in_order(60)


@several_writers
@pytest.mark.parametrize("release_fails", [False, True])
def test_a_queue_moves_on_after_its_rows_were_released_behind_a_long_handler(
    world, monkeypatch, release_fails
):
    stream, released, defer = (
        world.declare(types=["t"], backoff=[3600]),
        threading.Event(),
        queues.defer,
    )

    def defer_and_tell(deliveries):
        if deliveries and deliveries[0].row and not released.is_set():
            released.set()
            if release_fails:
                raise OperationalError
        defer(deliveries)

    monkeypatch.setattr(queues, "defer", defer_and_tell)
    stream.handler("long", group="g")(lambda event: released.wait(60))
    publish_numbers(stream, [0], fails=1)
    publish_numbers(stream, range(1, 3))
    stream.publish("long", {}, key="k0")
    publish_numbers(stream, range(3, 20))
    monkeypatch.setattr(pacing.Pace, "depth", 50)
    world.burst()
    StoredEvent.objects.filter(attempts=1).update(due_at=0)
    world.background()
    world.wait_for_effects(20)
    assert (released.is_set(), world.effects()) == (True, list(range(20)))


@on_postgres
@pytest.mark.slow
def test_workers_that_wait_for_a_hot_key_ask_little_of_redis(world, own_redis):
    """Each command inside a script counts, so this would show a scan of the others' entries.

    An entry is also read when it changes hands, which happens more often on a busy machine.
    """
    stream = Stream("s")
    stream.handler("t", group="g")(id)
    publish_numbers(stream, range(3000))
    world.relay()
    own_redis.call("CONFIG", "RESETSTAT")
    for _ in range(2):
        world.background(relay=False)
    wait_for(lambda: ProcessedEvent.objects.count() == 3000, seconds=90)
    assert own_redis.call("INFO", "commandstats")["cmdstat_xrange"]["calls"] < 4 * 3000


@pytest.mark.parametrize(("batch", "most"), [(None, 2), (50, 0.5)])
def test_stored_events_take_few_statements_of_ours_each(world, monkeypatch, batch, most):
    monkeypatch.setattr(pacing, "WORK_AHEAD", 0.4)
    stream = world.declare(backoff=[3600], batch=batch)
    publish_numbers(stream, [0], fails=1)
    publish_numbers(stream, range(1, 600))
    world.burst()
    StoredEvent.objects.filter(attempts=1).update(due_at=0)
    statements = []

    def count(execute, sql, *arguments):
        statements.append("failedevent" in sql)
        return execute(sql, *arguments)

    def watch(connection, **kwargs):
        connection.execute_wrappers.append(count)

    connection_created.connect(watch)
    world.burst("--no-relay")
    connection_created.disconnect(watch)
    assert world.effects() == list(range(600))
    assert 0 < sum(statements) < 600 * most


@several_writers
def test_workers_that_wait_behind_a_key_that_moves_store_none_of_it(
    world, little_room, monkeypatch
):
    monkeypatch.setattr(pacing, "WORTH_STORING", 600)  # However slow this machine is.
    monkeypatch.setattr(intake, "COPY_AFTER", 600)
    publish_numbers(world.declare(function="take_20_ms"), range(90))
    world.relay()
    stored = []
    monkeypatch.setattr(queues, "append", stored.extend)
    for _ in range(3):
        world.background()
    wait_for(lambda: stored or Effect.objects.count() == 90)
    assert (stored, world.effects()) == ([], list(range(90)))


@several_writers
def test_a_worker_that_stands_aside_only_glances_and_takes_over_when_the_other_stops(
    world, monkeypatch
):
    monkeypatch.setattr(in_flight, "MOST_ENTRIES", 30)
    monkeypatch.setattr(pacing, "WORTH_STORING", 600)
    monkeypatch.setattr(intake, "COPY_AFTER", 600)
    monkeypatch.setattr(aside, "ASIDE_FOR", 0.3)
    released, begin = [], aside.Aside.begin

    def note(self, waiting, checkpoint):
        released.append(len(waiting))
        begin(self, waiting, checkpoint)

    monkeypatch.setattr(aside.Aside, "begin", note)
    publish_numbers(world.declare(function="take_20_ms"), range(250))
    first = world.background()
    world.wait_for_effects(1)
    world.background()
    wait_for(lambda: any(one == 30 and then <= aside.GLANCE for one, then in pairwise(released)))
    first.worker.stopping.set()
    world.wait_for_effects(250)
    world.assert_in_order(250)
