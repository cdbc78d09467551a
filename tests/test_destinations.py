"""One tenant's backlog, and one destination's failures, hold up no other."""

import asyncio
from collections import Counter
from dataclasses import dataclass

import pytest
from django.core.exceptions import ImproperlyConfigured
from prometheus_client import generate_latest

from streams_app import Stream, context
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.failure import Failure
from streams_app.consumer.gates.breaker import Breakers
from streams_app.consumer.outcome import Kind, Outcome, dead
from streams_app.consumer.stored.due import DueInTurns
from streams_app.consumer.turns import Standings, turn_of
from streams_app.core.declarations import registry
from streams_app.core.entries import Entry
from streams_app.models import DeadLetter, HandlerState, ProcessedEvent, StoredEvent
from streams_app.observability.metrics import StatusCollector
from streams_app.outbox.write import new_message
from streams_app.runtime.leader import prune_records
from tools.processes import wait_for


def publish(count, tenant=None, keys=None, **data):
    name = f"{tenant} {data.get('host')}"
    with context(tenant=tenant):
        Stream("s").publish_many(
            {"type": "t", "data": {"n": n, **data}, "key": f"{name} {n % (keys or count)}"}
            for n in range(count)
        )


class Service:
    def __init__(self, down=(), **handler):
        self.down, self.calls = set(down), []
        Stream("s").handler("t", group="g", **handler)(self.handle)

    def handle(self, given):
        events = given if isinstance(given, list) else [given]
        (name,) = {event.data.get("host") or event.headers.get("tenant") for event in events}
        self.calls.append(name)
        if name in self.down or "all" in self.down:
            raise ConnectionError("It is not answering.")


def done(result, field="tenant"):
    return Counter((o.event.data | o.event.headers).get(field) for o in result.processed)


# Turns


def test_tenants_take_turns_in_a_test_too(streams):
    service = Service()
    publish(20, "big")
    publish(2, "small")
    streams.drain()
    assert service.calls[:5] == ["big", "small", "big", "small", "big"]


@pytest.mark.parametrize("small_is_stored", [False, True])
def test_a_free_slot_goes_to_a_small_tenant_behind_a_large_backlog(world, small_is_stored):
    """The large one's calls end one at a time, and only when the test says so."""
    stream, starts, ends = Stream("s"), [], []
    stream.group("g", concurrency=3)

    @stream.handler("t", group="g", atomic=False)
    async def call(event):
        starts.append(event.headers["tenant"])
        while starts[-1] == "big" and not (ends and ends.pop()) and not latch.path.exists():
            await asyncio.sleep(0.01)

    latch = world.latch()
    publish(1500, "big", keys=700)
    if small_is_stored:
        publish(1, "small")
    world.background()
    wait_for(lambda: StoredEvent.objects.count() >= 1490 + small_is_stored)
    if not small_is_stored:
        publish(1, "small")
    wait_for(StoredEvent.objects.filter(tenant="small").exists)
    shown = world.status()["streams"]["s"]["groups"]["g"]
    assert [one["name"] for one in shown["waiting"]] == ["big", "small"]
    ends.append(True)
    wait_for(lambda: len(starts) > 3)
    assert starts[:4] == ["big", "big", "big", "small"]


def test_a_backlog_without_tenants_is_not_stored(world):
    stream, latch = world.declare(options={"concurrency": 2}, atomic=False), world.latch()
    publish(100, **latch.data)
    worker = world.background()
    latch.entered(2)
    passes = set()
    wait_for(lambda: passes.add(worker.worker.consumers[0]._poll_at) or len(passes) > 8)
    assert (stream.name, StoredEvent.objects.count()) == ("s", 0)


def test_due_rows_are_chosen_by_tenant_and_then_by_destination(streams):
    Service({"all"}, destination="host", backoff=[3600])
    Stream("s").group("g", breaker=False)
    for host in "abcdef":
        publish(30, "many", host=host)
    publish(30, "one", host="z")
    publish(30)
    streams.drain(retries=False)
    StoredEvent.objects.update(due_at=0)
    rows, (group,) = StoredEvent.objects.in_bulk(), registry.groups()

    standings = Standings()

    def choose(chooser, count, load):
        chosen = chooser.choose(count, load, standings)
        return [(rows[due.id].tenant, rows[due.id].destination) for due in chosen]

    chosen = choose(DueInTurns(group), 18, {})
    assert Counter(tenant for tenant, _ in chosen) == {"many": 6, "one": 6, "": 6}
    assert {host for tenant, host in chosen if tenant == "many"} == set("abcdef")
    busy = {turn_of("many", "a"): 5, 0: 5}
    assert choose(DueInTurns(group), 3, busy) == [("one", "z")] * 3
    chooser = DueInTurns(group)
    assert len({one for _ in range(18) for one in choose(chooser, 1, {})}) == 8
    for turn in (0, turn_of("one", "z"), *(turn_of("many", host) for host in "abcde")):
        standings.note(turn, has_failed=True)
    standings.note(turn_of("many", "f"), has_failed=False)
    assert (
        choose(chooser, 9, {0: 9, standings.turn_for(turn_of("one", "z")): 9})
        == [("many", "f")] * 9
    )


# Breakers


@pytest.mark.parametrize("handler", [{}, {"atomic": False}, {"batch": 5, "max_attempts": 2}])
def test_a_tenants_breaker_holds_up_no_other_tenant(streams, handler):
    service = Service({"down"}, **handler)
    publish(40, "down")
    streams.drain(retries=False)
    service.calls.clear()
    publish(40, "down")
    publish(3, "up")
    publish(3)
    result = streams.drain(retries=False)
    assert done(result) == {"up": 3, None: 3}
    assert service.calls.count("down") < 10  # A probe may have come due.
    service.down.clear()
    assert (done(streams.drain()), DeadLetter.objects.count()) == ({"down": 80}, 0)


@pytest.mark.parametrize("destination", ["host", lambda event: event.data["host"]])
def test_a_destination_has_a_breaker_of_its_own_and_an_event_without_one_runs(streams, destination):
    Service({"dead"}, destination=destination)
    publish(20, "acme", host="dead")
    publish(2, "acme", host="alive")
    publish(2, "acme")
    assert done(streams.drain(retries=False), "host") == {"alive": 2, None: 2}
    assert HandlerState.objects.exclude(opened_at=None).get().destination == "dead"


@pytest.mark.parametrize("keys_each", [1, pytest.param(3, marks=pytest.mark.slow), 12])
@pytest.mark.sampled(3)
def test_an_outage_of_every_destination_makes_no_dead_letter(streams, keys_each):
    service = Service({"all"}, max_attempts=2)
    for number in range(15):
        publish(keys_each, f"t{number}")
    assert not streams.drain(retries=False, skip=40).dead
    service.down = {"t3"}
    publish(1, "new")
    result = streams.drain(retries=False, skip=90)
    assert done(result).total() == 14 * keys_each + 1
    assert {outcome.event.headers["tenant"] for outcome in result.dead} <= {"t3"}


@pytest.mark.parametrize(
    ("tenants", "handler"),
    [
        ([None], {}),
        (["a", "b", "c"], {}),
        ([None], {"batch": 5}),
        ([None], {"atomic": False, "destination": lambda event: event.key}),
    ],
)
def test_a_fixed_set_of_bad_events_with_on_dead_cannot_keep_a_breaker_open(
    streams, tenants, handler
):
    stream, given_up = Stream("s"), []
    options = {"max_attempts": 2, "backoff": [8], "on_dead": lambda *both: given_up.append(both)}

    @stream.handler("t", group="g", **options, **handler)
    def read(given):
        for event in given if isinstance(given, list) else [given]:
            event.data["value"]

    for data in ({}, {"value": 1}, {"value": 2}):
        for device in range(12):
            stream.publish(
                "t", data, key=device, headers={"tenant": tenants[device % len(tenants)]}
            )
    result = streams.drain(retries=False, skip=120)
    assert (len(given_up), len(result.processed)) == (12, 24)


@pytest.mark.parametrize("handler", [{}, {"batch": 4}, {"atomic": False}])
def test_a_probe_uses_no_attempt_before_its_events_backoff_has_passed(streams, handler):
    options = {"max_attempts": 2, "backoff": [3600], "on_dead": print, **handler}
    service = Service({"down"}, **options)
    publish(12, "down")
    streams.drain(retries=False)
    calls = len(service.calls)
    assert not streams.drain(retries=False, skip=600).dead
    assert len(service.calls) > calls
    assert not StoredEvent.objects.filter(attempts__gt=1).exists()


def test_healthy_destinations_leave_no_state_and_idle_ones_are_forgotten(streams):
    service = Service({"flaky"}, destination="host", backoff=[1])
    for number in range(20):
        publish(1, host=f"h{number}")
    streams.drain(retries=False)
    assert not HandlerState.objects.exists()
    publish(1, host="flaky")
    streams.drain(retries=False)
    prune_records.prune(0)
    assert HandlerState.objects.filter(destination="flaky").exists()
    service.down.clear()
    streams.drain(retries=False, skip=2)
    prune_records.prune(0)
    assert not HandlerState.objects.exclude(destination=None).exists()


def test_monitors_name_some_destinations_and_hide_their_passwords(world, admin_client, caplog):
    Service({"all"}, destination="host", backoff=[3600], atomic=False)
    Stream("s").group("g", concurrency=50)
    for number in range(12):
        publish(11, host=f"https://user:hunter2@<b>{number}.example")
    world.burst()
    shown = world.status()["streams"]["s"]["groups"]["g"]
    assert (shown["destinations_waiting"], len(shown["waiting"])) == (12, 10)
    text, metrics = world.command("stream_status"), generate_latest(StatusCollector()).decode()
    page = admin_client.get("/admin/streams_app/overview/").text
    assert text.count("The breaker of") == 1 and "and 3 more" in text
    assert 'streams_breakers_open{group="g",stream="s"} 13.0' in metrics
    assert "example" not in metrics and "@&lt;b&gt;" in page and "@<b>" in text
    assert not any("hunter2" in shown for shown in (text, page, caplog.text))


# Rates and batches


def test_each_destination_has_the_whole_rate(streams):
    service = Service(destination="host", rate="1/m")
    for host in "abc":
        publish(3, "acme", host=host)
    streams.drain()
    assert sorted(service.calls) == list("abc")
    streams.drain(skip=61)
    assert Counter(service.calls) == dict.fromkeys("abc", 2)


def test_tenants_share_a_handlers_rate_and_take_turns_at_it(streams):
    service = Service(rate="1/m")
    publish(30, "big")
    streams.drain()
    publish(2, "small")
    streams.drain(skip=4 * 61)
    assert Counter(service.calls) == {"big": 3, "small": 2}


def test_concurrent_calls_keep_to_each_destinations_rate(world):
    Stream("s").group("g", concurrency=50)

    @Stream("s").handler("t", group="g", atomic=False, destination="host", rate="10/s")
    async def call(event):
        starts[event.data["host"]].append(asyncio.get_running_loop().time())

    starts = {host: [] for host in "abc"}
    for host in starts:
        publish(12, host=host)
    world.background()
    wait_for(lambda: ProcessedEvent.objects.count() == 36)
    assert all(times[-1] - times[0] > 0.9 for times in starts.values())


def test_a_destination_function_that_fails_is_named_once(streams, caplog):
    Service(destination=lambda event: 1 / 0)
    publish(3)
    assert len(streams.drain().processed) == 3
    assert caplog.text.count("Service.handle raised ZeroDivisionError") == 1


def test_a_batch_has_one_destination(streams):
    service = Service(destination="host", batch=10)
    for host in "abab":
        publish(2, host=host)
    streams.drain()
    assert sorted(service.calls) == ["a", "b"]


async def _async_selector(event):
    return event.key


@pytest.mark.parametrize("bad", [5, "", ["host"], _async_selector])
def test_a_bad_destination_fails_at_start_up(bad):
    with pytest.raises(ImproperlyConfigured, match="destination must be the name of a data field"):
        Stream("s").handler("t", group="g", destination=bad)


def test_a_destination_function_must_take_the_event():
    with pytest.raises(ImproperlyConfigured, match="destination must take one argument"):
        Stream("s").handler("t", group="g", destination=lambda: 1)


def test_a_typed_handlers_destination_must_be_one_of_its_fields():
    @Stream("s").event("t")
    @dataclass
    class Due:
        host: str

    with pytest.raises(ImproperlyConfigured, match=r"not 'hots'\. Did you mean 'host'"):
        Stream("s").handler(Due, group="g", destination="hots")


def test_a_failure_uses_no_attempt_while_all_are_down_even_if_a_success_follows(world):
    world.declare(destination="to", max_attempts=1)
    world.burst()
    (group,) = registry.groups()

    def outcome(n, to, *, fails=True):
        run = [Delivery(group, Entry(-1, f"1-{n}", new_message("t", {"to": to}).to_fields()))]
        if not fails:
            return Outcome(Kind.PROCESSED, run)
        return dead(run[0], Failure.of(ConnectionError(), *run))._replace(handler_failed=True)

    breakers = Breakers(group)
    breakers.review([outcome(n, f"host {n}") for n in range(12)])
    reviewed = breakers.review([outcome(20, "a"), outcome(21, "a", fails=False)])
    assert [one.kind for one in reviewed] == [Kind.DEFERRED, Kind.PROCESSED]
