import datetime as dt
import json
import threading
import uuid
from contextlib import suppress
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.utils import timezone
from django.utils.safestring import mark_safe

from streams_app import InvalidEvent, Stream
from streams_app.broker import Broker
from streams_app.broker.notifier import Notifier
from streams_app.db.clock import database_now
from streams_app.models import DatabaseToken, OutboxEvent, ScheduledEvent
from streams_app.outbox import notify
from tests.world import in_thread, publish_numbers, several_writers
from tools.processes import wait_for


def test_an_event_exists_only_if_its_transaction_commits(world):
    stream = world.declare()
    with suppress(RuntimeError), transaction.atomic():
        stream.publish("t", {"n": 0})
        raise RuntimeError
    with transaction.atomic():
        stream.publish("t", {"n": 1})
        with suppress(RuntimeError), transaction.atomic():
            stream.publish("t", {"n": 2})
            raise RuntimeError
    world.burst()
    assert world.effects() == [1]


def test_wire_format(world):
    world.configure(SOURCE="shop")
    moment = dt.datetime(2027, 1, 2, 3, 4, 5, 678901, dt.UTC)
    data = {
        "sum": Decimal("1.10"),
        "at": moment,
        "id": uuid.UUID(int=1),
        "text": "é\0\ud800",
        "big": 1e16,
    }
    event = Stream("s").publish("t", data, business_id=7, key=uuid.UUID(int=2))
    world.relay()
    (entry,) = world.entries()
    assert entry.pop("outbox") == f"{DatabaseToken.objects.get()}:{OutboxEvent.objects.get().id}"
    assert (
        json.loads(entry.pop("data"))
        == event.data
        == {
            "sum": "1.10",
            "at": "2027-01-02T03:04:05.678901+00:00",
            "id": str(uuid.UUID(int=1)),
            "text": "é\0\ud800",
            "big": 1e16,
        }
    )
    assert dt.datetime.fromisoformat(entry.pop("time")) == event.time
    assert entry == {
        "specversion": "1.0",
        "id": event.id,
        "source": "shop",
        "type": "t",
        "subject": str(uuid.UUID(int=2)),
        "businessid": "7",
        "datacontenttype": "application/json",
    }
    assert uuid.UUID(event.id).version == 7


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"data": {"a": object()}}, "type object has no JSON form"),
        ({"data": {"a": float("nan")}}, "NaN"),
        ({"data": {"a": Decimal("NaN")}}, "NaN"),
        ({"data": "x" * 2**20}, "limit is 1 MiB"),
        ({"data": nested(101)}, "100 levels"),
        ({"business_id": ""}, "business_id is empty"),
        ({"business_id": "x" * 256}, "business_id has 256 characters"),
        ({"business_id": 1.5}, "not float"),
        ({"business_id": True}, "not bool"),
        ({"key": 10**5000}, "key has more than 255 digits"),
        ({"at": dt.datetime.max.replace(tzinfo=dt.timezone(dt.timedelta(hours=-12)))}, "year 9999"),
        ({"key": "a\0"}, "key holds a NUL"),
        ({"type": " "}, "type is empty"),
        ({"delay": -1}, "delay must be between"),
        ({"delay": "5"}, "delay must be a timedelta"),
        ({"delay": 1, "at": timezone.now()}, "not both"),
        ({"at": dt.datetime(2030, 1, 1)}, "no time zone"),  # noqa: DTZ001
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(arguments, cause):
    with pytest.raises(InvalidEvent, match=cause):
        Stream("s").publish_many(
            [{"type": "t", "data": {}}, {"type": "t", "data": {}, **arguments}]
        )
    assert not OutboxEvent.objects.exists()


def test_the_largest_events_arrive_whole(world):
    stream, seen = Stream("s"), []
    stream.handler("*", group="g")(lambda event: seen.append(event.data))
    sent = [str(n % 10) * (2**20 - 2) if n % 2 else nested(100) for n in range(20)]
    for index, data in enumerate(sent):
        stream.publish("é" * 255, data, business_id=f"{index:😀>255}", key="😀" * 255)
    world.burst()
    assert seen == sent


def test_apublish_and_publish_many_keep_order(world):
    stream = world.declare()
    async_to_sync(stream.apublish)("t", {"n": 0}, key="k0")
    publish_numbers(stream, range(1, 1200))
    world.relay()
    assert [json.loads(entry["data"])["n"] for entry in world.entries()] == list(range(1200))


def test_the_relay_is_woken_once_per_transaction_and_only_after_commit(world):
    stream = Stream("s")
    notifier = Notifier(transaction.get_connection().settings_dict["NAME"])
    with Broker() as broker:
        notifier.keep_alive(broker)
        with transaction.atomic():
            with suppress(RuntimeError), transaction.atomic():
                stream.publish("t", {})
                raise RuntimeError
            stream.publish("t", {})
            Stream("s2").publish("t", {})
            assert notifier.listen(broker, 0) == (set(), set())
        assert notifier.listen(broker, 0) == ({"s", "s2"}, set())
    assert world.redis(notifier.key).xlen(notifier.key) == 2  # One entry came with the key.


def test_a_busy_producer_notifies_once_for_many_commits_and_all_are_sent(world, monkeypatch):
    for module in ("notify", "relay"):
        monkeypatch.setattr(f"streams_app.outbox.{module}.QUIET_FOR", 2)
    monkeypatch.setattr(notify, "BUSY_WITHIN", 60)
    monkeypatch.setattr("streams_app.outbox.relay.POLL_EVERY", 3600)
    stream, key = world.declare(), Notifier(transaction.get_connection().settings_dict["NAME"]).key
    world.background()
    wait_for(lambda: world.redis(key).exists(key))
    for n in range(40):
        publish_numbers(stream, [n])
    kinds = [kind for _, notice in world.redis(key).xrange(key) for kind in notice]
    assert kinds.count(b"now") > notify.BUSY_AFTER  # A few commits together are not held back.
    assert b"busy" in kinds and len(kinds) < 20
    world.wait_for_effects(40)


def test_a_missing_relay_is_logged_once(world, caplog):
    for _ in range(3):
        Stream("s").publish("t", {})
    assert caplog.text.count("Run `manage.py stream_consume`") == 1


def test_a_frozen_redis_is_tried_once_and_fails_no_commit(world, own_redis, caplog, monkeypatch):
    tries, send = [], Notifier.notify
    monkeypatch.setattr(Notifier, "notify", lambda *args: (tries.append(1), send(*args))[1])
    own_redis.call("CLIENT", "PAUSE", 60_000)
    for _ in range(20):
        Stream("s").publish("t", {})
    assert (OutboxEvent.objects.count(), len(tries)) == (20, 1)
    assert caplog.text.count("safe in the outbox") == 1


def test_a_connection_closed_while_idle_does_not_pause_wake_ups(world, own_redis):
    Stream("other").publish("t", {})
    own_redis.call("CLIENT", "KILL", "TYPE", "normal")
    Stream("s").publish("t", {})
    assert not notify.waker.failing


def test_a_test_suite_leaves_redis_alone_by_default(world, own_redis):
    world.configure(WAKE_IN_TESTS=False)
    before = own_redis.call("INFO", "stats")["total_connections_received"]
    Stream("s").publish("t", {})
    assert own_redis.call("INFO", "stats")["total_connections_received"] == before + 1


def test_a_delayed_event_waits_and_then_arrives(world):
    stream = world.declare()
    stream.publish("t", {"n": 2}, delay=dt.timedelta(hours=1))
    stream.publish("t", {"n": 0}, at=timezone.now() - dt.timedelta(hours=1))
    world.background()
    event = stream.publish("t", {"n": 1}, delay=0.3)
    world.wait_for_effects(2)
    assert world.effects() == [0, 1]
    # The relay records a send after Redis has it, so the handler can be quicker.
    sent_at = wait_for(lambda: OutboxEvent.objects.get(event_id=event.id).sent_at)
    assert sent_at >= event.time - dt.timedelta(milliseconds=2)
    assert ScheduledEvent.objects.count() == 1


def wait_until_due():
    wait_for(
        lambda: not ScheduledEvent.objects.filter(position__gte=database_now("default") - 2000)
    )


def test_a_delayed_event_takes_its_place_when_due_even_if_the_relay_is_late(world):
    stream = world.declare()
    with transaction.atomic():
        stream.publish("t", {"n": 2}, key="k", delay=1.1)
        stream.publish("t", {"n": 1}, key="k", delay=1)
        stream.publish("t", {"n": 0}, key="k")
    wait_until_due()
    stream.publish("t", {"n": 3}, key="k")
    world.burst()
    assert world.effects() == [0, 1, 2, 3]


def test_cancel_says_whether_it_came_in_time(world):
    stream = world.declare()
    stream.publish("t", {"n": 0}, business_id="late", delay=0.05)
    wait_until_due()
    stream.publish("t", {"n": 1}, business_id="a", delay=3600)
    assert [stream.cancel("t", "late"), stream.cancel("t", "A"), stream.cancel("u", "a")] == [
        False
    ] * 3
    with suppress(RuntimeError), transaction.atomic():
        assert stream.cancel("t", "a")
        raise RuntimeError
    assert [stream.cancel("t", "a"), stream.cancel("t", "a")] == [True, False]
    world.burst()
    assert world.effects() == [0]


@several_writers
def test_a_cancel_that_commits_after_the_due_time_still_holds(world):
    stream = world.declare()
    world.relay()
    stream.publish("t", {"n": 0}, business_id="a", delay=2)
    results, finish = [], threading.Event()

    def cancel():
        with transaction.atomic():
            results.append(stream.cancel("t", "a"))
            finish.wait(60)

    thread = in_thread(cancel)
    wait_for(lambda: results)
    wait_until_due()
    stream.publish("t", {"n": 1})
    world.background()
    world.wait_for_effects(1)
    finish.set()
    thread.join()
    assert (results, len(world.entries()), world.effects()) == ([True], 1, [1])


@pytest.mark.django_db
def test_many_events_are_stored_as_one_would_be():
    keys = ["007", "NULL", "None", 'a,"b"\\', "{c}", " d ", "é%s", "1e3", "'"]
    events = [{"type": "t", "data": key, "key": mark_safe(key), "business_id": key} for key in keys]
    events[3]["headers"] = {"request_id": "r"}
    (stream := Stream("s")).publish_many(events)
    for event in events:
        stream.publish(**event)
    columns = ("key", "business_id", "data", "attributes", "key_hash", "correlation_hash")
    rows = list(OutboxEvent.objects.order_by("id").values_list(*columns))
    assert rows[: len(keys)] == rows[len(keys) :]
