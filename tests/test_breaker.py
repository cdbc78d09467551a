"""An outage of someone else's service is not the events' fault."""

import json
import threading

import pytest
from django.core.management import CommandError
from prometheus_client import generate_latest

from streams_app import Reject, Retry, Stream
from streams_app.consumer.gates import breaker
from streams_app.models import DeadLetter, HandlerState, OperatorAction, StoredEvent
from streams_app.observability.metrics import StatusCollector
from tests.chaos.outage import run_outage
from tests.probe.models import Effect
from tests.world import publish_numbers, several_writers
from tools.processes import wait_for


class Service:
    """A handler for it, and what it has been asked."""

    def __init__(self, stream="s", group="g", **handler):
        self.is_down, self.bad, self.calls = True, set(), []
        self.stream = Stream(stream)
        self.stream.handler("t", group=group, **handler)(self.handle)

    def handle(self, given):
        events = given if isinstance(given, list) else [given]
        self.calls.append([event.data["n"] for event in events])
        if self.is_down or self.bad.intersection(self.calls[-1]):
            raise ConnectionError("The carrier is not answering.")
        Effect.objects.bulk_create(Effect(group="g", key=e.key, n=e.data["n"]) for e in events)


def is_open():
    return HandlerState.objects.exclude(opened_at=None).exists()


def applied():
    return list(Effect.objects.order_by("id").values_list("n", flat=True))


def test_default_retries_last_over_an_hour(streams):
    service = Service()
    publish_numbers(service.stream, [0])
    assert not streams.drain(retries=False, skip=3600).dead
    assert len(streams.drain(retries=False, skip=2 * 3600).dead) == 1
    assert len(service.calls) == 15


@pytest.mark.parametrize("handler", [{}, {"batch": 20}, {"atomic": False}])
@pytest.mark.slow
def test_an_outage_longer_than_all_attempts_makes_no_dead_letter(streams, handler):
    """It opens with no first success, closes on one, and does both again."""
    service = Service(max_attempts=3, **handler)
    for start in (0, 200):
        service.is_down = True
        publish_numbers(service.stream, range(start, start + 200), keys=50)
        streams.drain(retries=False)
        assert is_open()
        service.calls.clear()
        streams.drain(retries=False, skip=215)
        probes = [n for (n,) in service.calls]
        # After 1, 3, 7, 15 and 31 seconds, and then every 30.
        assert len(probes) == len({n % 50 for n in probes}) == 11
        service.is_down = False
        streams.drain(retries=False, skip=30)
        assert (is_open(), StoredEvent.objects.count()) == (False, 0)
    for key in range(50):
        assert [n for n in applied() if n % 50 == key] == list(range(key, 400, 50))


def test_rejections_one_keys_failures_and_failures_between_successes_do_not_open_it(streams):
    service = Service(max_attempts=12, backoff=[3600])
    service.is_down, service.bad = False, {-1, *range(0, 60, 2)}
    service.stream.handler("rejected", group="g")(lambda event: (_ for _ in ()).throw(Reject("no")))
    service.stream.publish_many({"type": "rejected", "data": {}} for _ in range(20))
    service.stream.publish("t", {"n": -1})
    assert len(streams.drain().dead) == 21
    publish_numbers(service.stream, range(60), keys=60)
    assert len(streams.drain(retries=False).retrying) == 30
    assert not is_open()


def test_it_can_be_switched_off(streams):
    Stream("s").group("g", breaker=False)
    publish_numbers(Service(max_attempts=2).stream, range(30), keys=30)
    assert (len(streams.drain().dead), is_open()) == (30, False)


def test_an_open_breaker_holds_only_its_own_handlers_keys(streams):
    service = Service()
    service.stream.handler("u", group="g")(lambda e: Effect.objects.create(n=e.data["n"]))
    publish_numbers(service.stream, range(20), keys=20)
    for n, key in enumerate(["k19", "free"]):
        service.stream.publish("u", {"n": n}, key=key)
    streams.drain(retries=False)
    assert (is_open(), applied()) == (True, [1])


@pytest.mark.once
@pytest.mark.slow
def test_good_events_behind_thousands_of_bad_ones_wait_under_a_minute(streams):
    service = Service()
    service.is_down, service.bad = False, {*range(2000), *range(2100, 2103)}
    publish_numbers(service.stream, range(2103), keys=2103)
    streams.drain(retries=False, skip=59)
    assert sorted(applied()) == list(range(2000, 2100))


def test_good_events_between_two_runs_of_bad_ones_are_found(streams):
    service = Service()
    service.is_down, service.bad = False, {*range(100), *range(130, 200)}
    publish_numbers(service.stream, range(200), keys=200)
    streams.drain(retries=False, skip=180)
    assert sorted(applied()) == list(range(100, 130))


@pytest.mark.parametrize("max_attempts", [2, 15])
def test_batches_that_ask_for_a_retry_open_it(streams, max_attempts):
    @Stream("s").handler("t", group="g", batch=50, max_attempts=max_attempts)
    def send(events):
        raise Retry(after=5)

    publish_numbers(Stream("s"), range(100), keys=100)
    streams.drain(retries=False, skip=240)
    assert (is_open(), DeadLetter.objects.count()) == (True, 0)


def test_in_an_unordered_group_the_events_of_one_key_open_it(streams):
    Stream("s").group("g", ordered=False)
    publish_numbers(Service(max_attempts=3).stream, range(30), keys=1)
    assert (streams.drain(retries=False, skip=60).dead, is_open()) == ([], True)


@pytest.mark.slow
def test_a_service_that_comes_and_goes_does_not_get_the_whole_backlog(streams):
    stream, successes, calls = Stream("s"), [], []

    @stream.handler("t", group="g")
    def call(event):
        calls.append(event)
        if not successes:
            raise ConnectionError
        successes.pop()

    publish_numbers(stream, range(100), keys=100)
    streams.drain(retries=False, skip=10)
    for _ in range(4):
        successes[:], calls[:] = [1], []
        streams.drain(retries=False, skip=60)
        assert not successes
        assert len(calls) < 20


@pytest.mark.slow
def test_events_that_fail_while_others_succeed_use_up_their_attempts(streams):
    service = Service(max_attempts=3, backoff=[1])
    service.is_down, service.bad = False, set(range(60))
    publish_numbers(service.stream, range(60), keys=60)
    for n in range(100, 125):
        service.stream.publish("t", {"n": n})
        streams.drain(retries=False, skip=2)
        while applied()[-1:] != [n]:
            streams.drain(retries=False, skip=2)
    assert DeadLetter.objects.count() == 60


@pytest.mark.slow
def test_obeying_retry_after_kills_no_healthy_event(streams):
    stream, allowance = Stream("s"), []

    @stream.handler("t", group="g")
    def call(event):
        if not allowance:
            raise Retry(after=1)
        Effect.objects.create(n=event.data["n"], attempt=allowance.pop())

    publish_numbers(stream, range(100), keys=100)
    for _ in range(60):
        allowance[:] = [1] * 5
        streams.drain(retries=False, skip=1)
    assert (sorted(applied()), DeadLetter.objects.count()) == (list(range(100)), 0)


def test_a_burst_ends_and_every_monitor_shows_the_breaker(world, caplog):
    service = Service(backoff=[3600])
    publish_numbers(service.stream, range(30), keys=30)
    world.burst()
    HandlerState.objects.update(next_probe_at=2**55)
    assert "opens, and probes again in 1 s: ConnectionError: The carrier" in caplog.text
    status = json.loads(world.command("stream_status", "--json"))
    (shown,) = status["streams"]["s"]["groups"]["g"]["breakers"]
    assert (status["healthy"], shown["next_probe_in"] > 0) == (False, True)
    assert "after: ConnectionError: The carrier is not answering." in world.command("stream_status")

    metrics = generate_latest(StatusCollector()).decode()
    assert 'streams_breakers_open{group="g",stream="s"} 1.0' in metrics
    assert 'streams_breaker_next_probe_seconds{error="ConnectionError",group="g"' in metrics

    service.is_down = False
    world.command("stream_group", "probe", "s/g")
    world.burst()
    assert (len(applied()), is_open(), OperatorAction.objects.get().action) == (21, False, "probe")
    with pytest.raises(CommandError, match="No breaker of s/g is open"):
        world.command("stream_group", "probe", "s/g")


@several_writers
def test_what_was_in_flight_when_it_opened_is_kept_and_uses_no_attempt(world, monkeypatch):
    monkeypatch.setattr(breaker, "LONGEST_WAIT", 1.0)
    stream, entered, down = Stream("s"), threading.Event(), [True]

    @stream.handler("t", group="g", max_attempts=2, backoff=[3600])
    def call(event):
        if event.data["n"] < 0 and not entered.is_set():
            entered.set()
            wait_for(is_open)
        if down:
            raise ConnectionError
        Effect.objects.create(group="g", n=event.data["n"], attempt=event.attempt)

    stream.publish("t", {"n": -1})
    world.background()
    entered.wait(60)
    world.background()
    publish_numbers(stream, range(30), keys=30)
    wait_for(lambda: StoredEvent.objects.count() == 31)
    down.clear()
    world.wait_for_effects(22)
    assert world.effects(column="attempt", n=-1) == [1]


def test_events_parked_for_a_handler_that_a_release_has_changed_go_on(world):
    service = Service(backoff=[0])
    publish_numbers(service.stream, range(30), keys=30)
    world.burst()
    world.forget_declarations()
    world.declare(types=["other", "t"])
    world.burst()
    assert sorted(world.effects()) == list(range(30))
    assert "Nothing is urgent" in world.command("stream_status", "--check")


@pytest.mark.once
@pytest.mark.slow
def test_the_parcels_example_rides_out_an_outage_with_two_workers():
    result = run_outage(events=60, keys=30, outage=9)
    assert result.clean, result


def test_failures_that_a_success_follows_leave_no_row_and_a_short_traceback(streams):
    service = Service(max_attempts=2, backoff=[3600])
    service.is_down, service.bad = False, {3, 8}
    publish_numbers(service.stream, range(10), keys=10)
    assert len(streams.drain(retries=False).retrying) == 2
    assert not HandlerState.objects.exists()
    assert StoredEvent.objects.first().traceback.count("File ") == 1
