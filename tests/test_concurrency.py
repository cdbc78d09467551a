"""Many calls in flight: order, exactly once, timeouts, stops and crashes hold all the same."""

import asyncio
import random
import re
import signal
import threading
import time

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connections
from django.db.models.expressions import RawSQL
from prometheus_client import generate_latest

from streams_app import Stream
from streams_app.broker.groups import RELEASED
from streams_app.consumer import consumer
from streams_app.consumer.stream import in_flight
from streams_app.consumer.stream.intake import Intake
from streams_app.core.polling import Polling
from streams_app.models import DeadLetter, ProcessedEvent, StoredEvent
from streams_app.observability.metrics import StatusCollector
from streams_app.runtime import watchdog
from tests.probe.models import Effect, Owner
from tests.world import on_postgres, publish_numbers, several_writers
from tools.processes import wait_for

THREADLESS = {"atomic": False, "function": "await_the_latch"}


def declare(world, concurrency, **handler):
    return world.declare(options={"concurrency": concurrency}, **handler)


def readers(world):
    """Those that hold entries. What a worker read ahead and then released is pending for nobody."""
    return {row["consumer"] for row in world.pending()} - {RELEASED.encode()}


def test_a_thousand_async_calls_wait_at_once_with_no_thread_each(world, admin_client):
    stream, latch = declare(world, 1000, **THREADLESS), world.latch()
    publish_numbers(stream, range(1100), keys=1050, **latch.data)
    threads = threading.active_count()
    world.background()
    latch.entered(1000)
    wait_for(lambda: world.status()["streams"]["s"]["groups"]["g"]["running"] == 1000)
    assert (latch.calls, threading.active_count() - threads < 20) == (1000, True)
    assert (
        'streams_running{group="g",stream="s"} 1000.0'
        in generate_latest(StatusCollector()).decode()
    )
    assert "1,000" in admin_client.get("/admin/streams_app/overview/").text
    latch.open()
    world.wait_for_effects(1100)
    world.assert_in_order(1100)


@pytest.mark.parametrize("kind", ["atomic", "batch", "not atomic", "async", "async and atomic"])
def test_each_key_runs_alone_and_in_order_through_retries_on_two_workers(world, kind):
    stream, rng, running, overlaps = Stream("s"), random.Random(1), set(), []
    stream.group("g", concurrency=6, breaker=False)

    def enter(events):
        overlaps.extend(running & (keys := {event.key for event in events}))
        running.update(keys)
        return keys

    def effects(events):
        if any(event.attempt <= event.data["fails"] for event in events):
            raise ValueError
        return [Effect(group="g", key=event.key, n=event.data["n"]) for event in events]

    def handle(given):
        keys = enter(events := given if kind == "batch" else [given])
        try:
            time.sleep(rng.random() / 200)
            Effect.objects.bulk_create(effects(events))
        finally:
            running.difference_update(keys)

    async def handle_async(event):
        keys = enter([event])
        try:
            await asyncio.sleep(rng.random() / 200)
            await Effect.objects.abulk_create(effects([event]))
        finally:
            running.difference_update(keys)

    options = {
        "atomic": kind not in ("not atomic", "async"),
        "batch": 5 if kind == "batch" else None,
    }
    stream.handler("t", group="g", backoff=[0], **options)(
        handle_async if "async" in kind else handle
    )
    for n in range(120):
        stream.publish("t", {"n": n, "fails": rng.random() < 0.08}, key=rng.randrange(15))
    world.background()
    world.background()
    world.wait_for_effects(120)
    world.assert_in_order(120)
    assert overlaps == []


@pytest.mark.parametrize("atomic", [True, False])
def test_with_concurrency_1_a_call_starts_only_when_the_last_has_committed(world, atomic):
    recorded = []

    @Stream("s").handler("t", group="g", atomic=atomic)
    async def handle(event):
        recorded.append(await ProcessedEvent.objects.exclude(event_id=event.id).acount())

    publish_numbers(Stream("s"), range(30), keys=30)
    world.burst()
    assert recorded == list(range(30))


@several_writers
@pytest.mark.parametrize(("declared", "at_once"), [(None, 3), (5, 5)])
def test_a_group_is_read_once_and_its_concurrency_defaults_to_threads(world, declared, at_once):
    stream, latch = declare(world, declared), world.latch()
    publish_numbers(stream, range(10), keys=10, **latch.data)
    world.background(threads=3)
    latch.entered(at_once)
    wait_for(lambda: world.status()["streams"]["s"]["groups"]["g"]["running"] == at_once)
    assert (latch.calls, len(readers(world))) == (at_once, 1)


@on_postgres
def test_calls_that_end_together_share_commits(world):
    all_wait = asyncio.Barrier(100)
    Stream("s").group("g", concurrency=100)

    @Stream("s").handler("t", group="g", atomic=False)
    async def handle(event):
        await all_wait.wait()

    publish_numbers(Stream("s"), range(100), keys=100)
    world.burst("-v0")
    rows = ProcessedEvent.objects.values_list(RawSQL("xmin::text", []), flat=True)
    assert len(rows) == 100 and len(set(rows)) < 50


def test_two_events_of_one_business_id_never_both_run_without_a_transaction(world):
    stream, latch = declare(world, 10, **THREADLESS), world.latch()
    same = {"type": "t", "data": {"n": 0, **latch.data}, "business_id": "x"}
    stream.publish_many({**same, "key": key} for key in range(5))
    latch.open()
    world.burst()
    assert (world.effects(), latch.calls) == ([0], 1)


def test_a_slow_call_holds_up_only_its_own_key_however_long_its_backlog(world):
    stream, slow, quick = declare(world, 4, **THREADLESS), world.latch(), world.latch()
    quick.open()
    publish_numbers(stream, range(1200), **slow.data)
    stream.publish("t", {"n": -1, **quick.data}, key="other")
    world.background()
    world.wait_for_effects(1)
    assert (world.effects(), slow.calls) == ([-1], 1)
    slow.open()
    world.wait_for_effects(30)
    world.stop_all()
    assert world.effects(key="k0") == list(range(slow.calls))


def test_a_pause_lets_calls_finish_and_starts_no_more(world):
    stream, latch = declare(world, 20, **THREADLESS), world.latch()
    publish_numbers(stream, range(50), keys=50, **latch.data)
    worker = world.background()
    latch.entered(20)
    world.command("stream_group", "pause", "s/g")
    wait_for(lambda: worker.worker.consumers[0].orders.is_paused)
    latch.open()
    wait_for(lambda: ProcessedEvent.objects.count() == 20 and not readers(world))
    assert latch.calls == 20
    world.command("stream_group", "resume", "s/g")
    world.wait_for_effects(50)


@pytest.mark.slow
def test_a_stop_finishes_and_records_every_call_in_flight(world):
    stream, latch = declare(world, 40, **THREADLESS), world.latch()
    publish_numbers(stream, range(60), keys=50, **latch.data)
    worker = world.worker()
    latch.entered(40)
    worker.signal(signal.SIGTERM)
    worker.logged("Stopping")
    latch.open()
    assert (worker.wait(), latch.calls, ProcessedEvent.objects.count()) == (0, 40, 40)
    world.burst()
    assert latch.calls == 60
    world.assert_in_order(60)


@several_writers
def test_a_stop_lets_concurrent_transactions_commit(world):
    stream, latch = declare(world, 6), world.latch()
    publish_numbers(stream, range(12), keys=12, **latch.data)
    worker = world.background().worker
    latch.entered(6)
    worker.stopping.set()
    world.stop_all()
    assert (latch.calls, len(world.effects())) == (6, 6)


@pytest.mark.slow
def test_an_async_call_past_its_timeout_is_cancelled_and_disturbs_no_other(world):
    stream, hang = (
        declare(world, 10, timeout=2, max_attempts=2, backoff=[0], **THREADLESS),
        world.latch(),
    )
    (quick := world.latch()).open()
    stream.publish("t", hang.data, key="hangs")
    publish_numbers(stream, range(20), keys=20, **quick.data)
    worker = world.worker()
    row = wait_for(DeadLetter.objects.first)
    assert row.cause.startswith("HandlerTimeout at tests.probe.handlers:")
    assert (hang.calls, len(set(world.effects(column="pid"))), len(world.effects())) == (2, 1, 20)
    assert "Its process ends" not in worker.log


@on_postgres
def test_an_async_call_whose_query_hangs_gives_up_its_connection_and_its_process(world):
    options = {"function": "await_after_a_query_that_hangs", "timeout": 0.3, "backoff": [3600]}
    declare(world, 10, atomic=False, **options).publish("t", {})
    assert world.worker("--burst").wait() == 70
    assert (StoredEvent.objects.get().cause[:14], Owner.objects.count()) == ("HandlerTimeout", 1)


@several_writers
@pytest.mark.slow
def test_the_calls_of_a_killed_worker_run_again_together_and_use_no_attempt(world):
    stream, latch = declare(world, 100, max_attempts=1, **THREADLESS), world.latch()
    publish_numbers(stream, range(100), keys=100, **latch.data)
    first = world.worker()
    latch.entered(100)
    first.kill()
    world.worker()
    latch.entered(200)
    latch.open()
    world.wait_for_effects(100)
    assert set(world.effects(column="attempt")) == {1}


@several_writers
@pytest.mark.slow
def test_an_event_that_kills_its_process_is_found_among_many(world):
    stream, latch = declare(world, 40, max_attempts=1, **THREADLESS), world.latch()
    stream.publish("t", {"crashes": True, **latch.data}, business_id="poison")
    publish_numbers(stream, range(39), keys=39, **latch.data)
    world.worker()
    latch.entered(40)
    latch.open()
    row = wait_for(DeadLetter.objects.first)
    wait_for(lambda: ProcessedEvent.objects.count() == 39)
    assert (row.business_id, row.cause, DeadLetter.objects.count()) == (
        "poison",
        "WorkerCrashed",
        1,
    )


def test_calls_outlast_a_restart_of_redis_and_run_once(world, own_redis):
    stream, latch = declare(world, 20, **THREADLESS), world.latch()
    publish_numbers(stream, range(40), keys=20, **latch.data)
    worker = world.worker()
    latch.entered(20)
    own_redis.stop()
    wait_for(lambda: re.search("Group s/g on .* Redis is unreachable", worker.log))
    own_redis.start()
    wait_for(lambda: re.search("Group s/g on .* is working again", worker.log))
    latch.open()
    wait_for(lambda: ProcessedEvent.objects.count() == 40)
    world.assert_in_order(40)


def test_a_starved_process_is_not_taken_for_a_blocked_event_loop(monkeypatch):
    class Stalled:
        def call_soon_threadsafe(self, *arguments):
            """It never gets to them."""

    def seen_as_stuck(seconds_between_looks):
        now, watch = [0.0], watchdog.LoopWatch()
        monkeypatch.setattr(watchdog, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
        for _ in range(20):
            now[0] += seconds_between_looks
            watch.look()
        return watch.stuck_for >= watchdog.BLOCKED_AFTER

    monkeypatch.setattr(watchdog.event_loop.shared, "loop", Stalled())
    monkeypatch.setattr(watchdog, "asyncio", type("Idle", (), {"current_task": lambda loop: None}))
    assert (seen_as_stuck(0.25), seen_as_stuck(0.9)) == (True, False)


@pytest.mark.parametrize("bad", [0, -1, 10_001, "5", 2.5, True])
def test_a_bad_concurrency_fails_at_start_up(bad):
    with pytest.raises(
        ImproperlyConfigured, match=f"concurrency of group 'g'.* 10,000, not {bad!r}"
    ):
        Stream("s").group("g", concurrency=bad)


@on_postgres
@pytest.mark.parametrize("sees_the_outage", [True, False])
@pytest.mark.parametrize("function", ["await_the_latch", "wait_for_the_latch"])
def test_a_call_that_outlasts_its_database_server_writes_nothing_on_the_next(
    world, database_server, function, sees_the_outage
):
    """That server may have lost the event, or an earlier one that must then run first."""
    stream, latch = declare(world, 5, atomic=False, function=function), world.latch()
    publish_numbers(stream, range(2), **latch.data)
    worker = world.worker()
    latch.entered()
    connections.close_all()
    if sees_the_outage:
        database_server.stop()
        wait_for(lambda: re.search("Group s/g on .* is waiting", worker.log))
        database_server.start()
        wait_for(lambda: re.search("Group s/g on .* is working again", worker.log))
    else:  # A quick restart fits between two of the group's queries.
        worker.signal_all(signal.SIGSTOP)
        database_server.stop()
        database_server.start()
        worker.signal_all(signal.SIGCONT)
    latch.open()
    wait_for(lambda: ProcessedEvent.objects.count() == 2)
    assert (world.effects(), set(world.effects(column="attempt"))) == ([0, 1], {1})
    assert latch.calls == 3


@several_writers
def test_a_trim_does_not_let_an_event_pass_a_running_one_of_its_key(world):
    stream, started, done = Stream("s"), [], []
    latches = {"a1": threading.Event(), "b1": threading.Event()}
    stream.group("g", concurrency=2)

    @stream.handler("t", group="g", backoff=[0])
    def handle(event):
        started.append(name := event.data["name"])
        if name in latches:
            latches[name].wait(30)
        if (name, event.attempt) == ("a1", 1):
            raise ValueError
        done.append(name)

    def send(*names):
        for name in names:
            stream.publish("t", {"name": name}, key=name[0])
        world.relay()

    send("a1", "b1")
    world.background(relay=False)
    wait_for(lambda: len(started) == 2)
    send("a2", "c1")
    world.redis().xtrim("s", 1, approximate=False)
    latches["b1"].set()
    wait_for(lambda: "c1" in done)
    latches["a1"].set()
    wait_for(lambda: len(done) == 4)
    assert done == ["b1", "c1", "a1", "a2"]


def test_entries_that_were_taken_just_before_an_outage_still_run(world, monkeypatch):
    stream, outages = declare(world, 2), [OperationalError("down")]

    def make_room(intake):
        if outages and intake.in_flight.taken:
            raise outages.pop()

    monkeypatch.setattr(Intake, "_make_room", make_room)
    monkeypatch.setattr(in_flight, "MOST_BYTES", 1)
    publish_numbers(stream, range(20), keys=1)
    world.relay()
    world.background()
    world.wait_for_effects(20)
    world.assert_in_order(20)
    assert outages == []


def test_a_stop_in_an_outage_ends_when_its_patience_does(world, monkeypatch):
    stream, latch = declare(world, 2, **THREADLESS), world.latch()
    publish_numbers(stream, [0], **latch.data)
    worker = world.background()
    latch.entered(1)

    def refuse(*arguments):
        raise OperationalError("down")

    monkeypatch.setattr(consumer, "RECORD_PATIENCE", 0.5)
    monkeypatch.setattr(consumer.Consumer, "_pass", refuse)
    worker.stop.received = True
    latch.open()
    wait_for(lambda: not world.workers[0][1].is_alive())
    assert not ProcessedEvent.objects.exists()


@several_writers
def test_calls_that_need_no_connection_pass_those_that_wait_for_one(world):
    stream, release, quick = Stream("s"), threading.Event(), []
    stream.group("g", concurrency=100)
    stream.handler("slow", group="g")(lambda event: release.wait(60))

    @stream.handler("quick", group="g", atomic=False)
    async def handle(event):
        quick.append(event.key)

    for n in range(25):
        stream.publish("slow" if n < 20 else "quick", {}, key=n)
    world.relay()
    world.background()
    wait_for(lambda: len(quick) == 5)
    assert not ProcessedEvent.objects.filter(type="slow").exists()
    release.set()


def test_the_halves_of_an_async_batch_start_with_no_poll(world, monkeypatch):
    monkeypatch.setattr(Polling, "interval", lambda self: 3600)

    @Stream("s").handler("t", group="g", atomic=False, batch=16, backoff=[3600])
    async def handle(events):
        await asyncio.sleep(0.1)
        if any(event.data["n"] == 0 for event in events):
            raise ValueError

    publish_numbers(Stream("s"), range(16), keys=16)
    world.relay()
    world.background()
    wait_for(lambda: ProcessedEvent.objects.count() == 15)
    assert StoredEvent.objects.get().attempts == 1


@pytest.mark.slow
def test_many_timeouts_at_once_do_not_end_the_worker(world):
    stream = Stream("s")
    stream.group("g", concurrency=100, breaker=False)

    @stream.handler("t", group="g", atomic=False, timeout=0.5, backoff=[3600])
    async def handle(event):
        try:
            await asyncio.Event().wait()
        finally:
            time.sleep(0.02)  # So that a hundred take as long to unwind as thousands would.

    publish_numbers(stream, range(100), keys=100)
    world.relay()
    worker = world.background().worker
    wait_for(lambda: StoredEvent.objects.filter(attempts=1).count() == 100)
    assert not worker.watchdog.timed_out
