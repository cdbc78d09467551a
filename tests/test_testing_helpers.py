from datetime import timedelta
from decimal import Decimal

import pytest
from django.db import transaction
from django.test import TestCase

from streams_app import Stream, testing
from tests.probe.models import Effect, Note
from tests.probe.script import declare


def effects():
    return list(Effect.objects.order_by("id").values_list("n", flat=True))


def test_assertions_match_subsets_and_show_what_was_found(streams):
    Stream("s").publish("order.paid", {"total": Decimal("1.50"), "more": 1}, business_id=7)
    (event,) = streams.assert_published("order.*", {"total": Decimal("1.50")}, business_id=7)
    assert streams.published(stream="s") == [event]
    streams.assert_not_published("order.paid", key="other")
    with pytest.raises(ValueError, match="Unknown stream"):
        streams.assert_not_published(stream="typo")
    with pytest.raises(AssertionError, match=r"(?s)found 0.*s order.paid key=7.*'1.50'"):
        streams.assert_published("order.paid", {"total": "2"})
    with pytest.raises(AssertionError, match="Expected 0"):
        streams.assert_not_published()


def test_drain_runs_dedup_retries_and_dead_letters(streams):
    stream = declare(backoff=[3600], max_attempts=3)
    for n, fails in enumerate([0, 2, 9]):
        stream.publish("t", {"n": n, "fails": fails}, key="k")
    result = streams.drain(twice=True)
    assert effects() == [0, 1]
    assert [len(result.processed), len(result.duplicate), len(result.retrying)] == [2, 3, 4]
    assert [str(outcome.error) for outcome in result.dead] == ["failure 3"]
    assert streams.drain() == testing.Drained()


def test_backoff_can_be_left_to_elapse(streams):
    declare(backoff=[100]).publish("t", {"n": 0, "fails": 1})
    streams.drain(retries=False, skip=70)
    assert effects() == []
    streams.drain(retries=False, skip=60)
    assert effects() == [0]


def test_skipping_ahead_runs_chains_of_delays_in_order(streams):
    stream = declare(types=["t"])
    stream.handler("chain", group="g")(lambda event: stream.publish("t", {"n": 1}, delay=600))
    stream.publish("t", {"n": 2}, delay=1500)
    stream.publish("t", {"n": 3}, delay=3600)
    stream.publish("chain", {}, delay=600)
    streams.drain()
    assert effects() == []
    streams.drain(skip=timedelta(minutes=30))
    assert effects() == [1, 2]


def test_commit_time_behaviour_shows_inside_a_test_transaction(streams):
    stream, hooks = Stream("s"), []

    @stream.handler("*", group="g", max_attempts=1)
    def handle(event):
        transaction.on_commit(lambda: hooks.append(event.type))
        if event.type == "bad":
            Note.objects.create(owner_id=999)

    stream.publish("bad", {})
    stream.publish("good", {})
    assert [outcome.event.type for outcome in streams.drain().dead] == ["bad"]
    assert hooks == ["good"]


def test_an_endless_chain_fails_the_test(streams, monkeypatch):
    monkeypatch.setattr("streams_app.testing.draining.MOST_ROUNDS", 10)
    stream = Stream("s")
    stream.handler("t", group="g")(lambda event: stream.publish("t", {}))
    stream.publish("t", {})
    with pytest.raises(AssertionError, match="Is there a loop"):
        streams.drain()


class InAnOrdinaryTestCase(TestCase):
    def test_flat_entries_and_long_jobs(self):
        stream = declare(stream={"business_id_field": "n"}, atomic=False)
        result = testing.deliver_entry(stream, {"n": 5}, twice=True)
        self.assertEqual((effects(), len(result.duplicate)), ([5], 1))
