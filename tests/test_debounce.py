"""Of a burst of events for one key, only the last runs."""

import pytest
from django.core.checks import run_checks

from streams_app import Stream, checks, testing
from streams_app.consumer import pacing
from streams_app.models import ProcessedEvent, StoredEvent
from tests.probe.models import Item
from tests.world import numbers, publish_numbers, recorder, several_writers
from tools.processes import wait_for


def test_debounce_needs_an_ordered_group():
    recorder(Stream("s"), debounce=1)
    Stream("s").group("g", ordered=False)
    assert "streams_app.E010" in [message.id for message in run_checks(tags=["streams"])]


def test_debounce_runs_the_last_of_a_burst_once_its_key_is_quiet(streams):
    stream = Stream("s")
    seen = recorder(stream, debounce=5)
    publish_numbers(stream, range(6), keys=2)
    streams.drain(skip=3)
    publish_numbers(stream, [6])
    result = streams.drain(skip=3)
    assert (numbers(seen), result.dead) == ([5], [])
    streams.drain(skip=3, twice=True)
    assert numbers(seen) == [5, 6]
    assert sorted(ProcessedEvent.objects.values_list("attempt", flat=True)) == [0] * 5 + [1] * 2


def test_debounce_never_skips_across_another_type(streams):
    stream = Stream("s")
    seen = recorder(stream, "a", "b", debounce=5)
    stream.handler("plain", group="g")(seen.append)
    for n, kind in enumerate(["a", "a", "b", "a", "plain", "a", "a"]):
        stream.publish(kind, {"n": n}, key="k")
    streams.drain(skip=6)
    assert numbers(seen) == [1, 2, 3, 4, 6]


def test_debounce_waits_at_most_ten_periods(streams):
    stream = Stream("s")
    seen = recorder(stream, debounce=500)
    for n in range(14):
        publish_numbers(stream, [n])
        streams.drain(skip=400)
    assert numbers(seen) == [12]


@pytest.mark.parametrize("business_ids", ["aba", "abb", "abab"])
def test_a_repeat_is_never_taken_for_the_last_of_a_burst(streams, business_ids):
    stream = Stream("s")
    seen = recorder(stream, debounce=5)
    for business_id in business_ids:
        stream.publish("t", {}, business_id=business_id, key="k")
    streams.drain(skip=20)
    assert ([event.business_id for event in seen], StoredEvent.objects.count()) == (["b"], 0)


def test_debounce_collapses_an_old_backlog_however_little_a_round_takes(world, monkeypatch):
    monkeypatch.setattr(pacing, "WORK_AHEAD", 0)
    seen = recorder(Stream("s"), debounce=3600)
    publish_numbers(Stream("s"), range(12), keys=1)
    world.burst()
    StoredEvent.objects.update(created_at=0, updated_at=0)
    StoredEvent.objects.exclude(due_at=None).update(due_at=0)
    world.burst()
    assert [event.data["n"] for event in seen] == [11]


def test_debounce_merges_previous_values(streams):
    seen = recorder(Stream("tracked"), "item.updated", debounce=5)
    item = Item.objects.create(code="x", stock=1)
    for changes in ({"stock": 2}, {"status": "held"}, {"stock": 3}):
        Item.objects.filter(pk=item.pk).update(**changes)
        streams.drain(skip=1)
    streams.drain(skip=5)
    (event,) = seen
    assert (event.data["stock"], event.previous) == (3, {"stock": 1, "doubled": 2, "status": "new"})


@several_writers
def test_a_burst_larger_than_a_claim_runs_once_and_again_for_what_arrives_mid_run(world):
    stream, latch = world.declare(debounce=1), world.latch()
    publish_numbers(stream, range(1200))
    publish_numbers(stream, [1200], **latch.data)
    world.relay()
    world.background(threads=2)
    latch.entered()
    publish_numbers(stream, [1201, 1202])
    wait_for(lambda: StoredEvent.objects.count() == 3)
    latch.open()
    world.wait_for_effects(2)
    assert (world.effects(), ProcessedEvent.objects.count()) == ([1200, 1202], 1203)


def test_check_refuses_debounce_with_once_per():
    Stream("s").handler("t", group="g", debounce=1, once_per="order")(print)
    (error,) = checks.check_declarations()
    assert error.id == "streams_app.E010" and "once_per" in error.msg


@pytest.mark.django_db(databases="__all__")
def test_a_burst_has_one_tenant():
    seen = []
    (stream := Stream("s")).handler("t", group="g", debounce=5)(lambda e: seen.append(e.data))
    for n, tenant in enumerate("aabba"):
        stream.publish("t", n, key="k", headers={"tenant": tenant})
    testing.drain(skip=10)
    assert seen == [1, 3, 4]
