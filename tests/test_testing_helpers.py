import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

import pytest
import time_machine
from django.db import transaction
from django.test import TestCase
from django.utils import timezone
from freezegun import freeze_time

from streams_app import Retry, Snooze, Stream, testing
from tests.probe.models import Effect, Item, Note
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


def test_each_event_of_a_backlog_keeps_or_loses_its_own_writes_and_hooks(streams):
    """On PostgreSQL, one statement ends an event's savepoint and begins the next one's."""
    stream, hooks = Stream("s"), []

    @stream.handler("t", group="g", max_attempts=1)
    def handle(event):
        Effect.objects.create(group="g", n=(n := event.data["n"]))
        if n % 10 in (2, 3):
            transaction.on_commit(partial(hooks.append, n))
        if n % 10 in (3, 7):
            raise ValueError
        if n % 10 == 9:
            Item.objects.create(code=n, owner_id=404)

    with TestCase.captureOnCommitCallbacks() as own:
        transaction.on_commit(print)
        for n in sorted([*range(40), 5, 15]):
            stream.publish("t", {"n": n}, business_id=n)
        result = streams.drain()
    assert effects() == [n for n in range(40) if n % 10 not in (3, 7, 9)]
    assert (hooks, own[0]) == ([2, 12, 22, 32], print)
    assert [len(result.processed), len(result.duplicate), len(result.dead)] == [28, 2, 12]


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


@pytest.mark.parametrize("options", [{}, {"rate": "1/h"}, {"batch": 5}, {"destination": "n"}])
def test_a_handlers_bug_makes_dead_letters_whatever_the_breaker_or_a_rate_does(streams, options):
    stream = Stream("s")
    stream.handler("t", group="g", max_attempts=3, **options)(lambda event: {}["typo"])
    stream.publish_many({"type": "t", "data": {"n": n % 2}} for n in range(25))
    result = streams.drain()
    assert len(result.dead) == (1 if "rate" in options else 25)
    with pytest.raises(AssertionError, match="not handled: 25") as failure:
        result.assert_handled()
    assert isinstance(failure.value.__cause__, KeyError)


@pytest.mark.parametrize("options", [{}, {"debounce": 5}])
def test_what_has_yet_to_run_is_not_handled(streams, options):
    def snooze(event):
        raise Snooze(after=60)

    (stream := Stream("s")).handler("t", group="g", **options)(snooze)
    event = stream.publish("t", {})
    result = streams.drain()
    assert [one.event.id for one in result.waiting] == [event.id]
    with pytest.raises(AssertionError, match=r"waits \((snooze|debounce)"):
        result.assert_handled()


@pytest.mark.parametrize("year", [2020, 2040])
@pytest.mark.parametrize(
    "fake", [freeze_time, partial(time_machine.travel, tick=False), time_machine.travel]
)
def test_everything_follows_a_faked_clock(streams, fake, year):
    def after(**duration):
        clock.move_to(timezone.now() + timedelta(**duration))
        return sorted(one.event.type for one in streams.drain(retries=False).processed)

    def fails_once(event):
        if event.attempt == 1:
            raise Retry(after=7200)

    stream = Stream("s")
    stream.handler("at", "delay", "tick", group="g")(lambda event: None)
    stream.handler("retry", group="g")(fails_once)
    stream.handler("debounce", group="g", debounce=10)(lambda event: None)
    stream.schedule("tick", cron="0 3 * * *", tz="UTC")
    with fake(datetime(year, 1, 1, tzinfo=UTC)) as clock:
        stream.publish("at", {}, at=timezone.now() + timedelta(hours=1))
        stream.publish("delay", {}, delay=3600)
        for name in ("retry", "debounce"):
            stream.publish(name, {})
        steps = [after(), after(minutes=59), after(minutes=2), after(hours=1), after(days=2)]
        assert steps == [[], ["debounce"], ["at", "delay"], ["retry"], ["tick", "tick"]]
        assert len(streams.drain(skip=timedelta(days=1)).processed) == 1
    assert [event.time.day for event in streams.published("tick")] == [1, 2, 3]


@pytest.mark.once
def test_each_test_starts_with_no_events(tmp_path):
    (tmp_path / "own_settings.py").write_text(
        'SECRET_KEY = "x"\nINSTALLED_APPS = ["streams_app", "seeded"]\n'
        'DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3"}}'
    )
    (app := tmp_path / "seeded").mkdir()
    (app / "__init__.py").touch()
    (app / "streams.py").write_text(
        "from django.db.models.signals import post_migrate\nfrom streams_app import Stream\n"
        "post_migrate.connect(lambda **_: Stream('s').publish('t', {}), weak=False)"
    )
    (app / "tests.py").write_text(
        "from django.test import TransactionTestCase\nfrom streams_app import testing\n"
        "class Empty(TransactionTestCase):\n"
        "    def test_first(self): assert testing.published() == []\n"
        "    test_after_a_flush = test_first"
    )
    command = [sys.executable, "-m", "django", "test", "--settings", "own_settings"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Ran 2 tests" in done.stderr) == (0, True), done.stderr
