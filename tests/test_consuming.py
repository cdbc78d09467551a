import asyncio
import json
import sys
from contextlib import suppress

import pytest
from django.db import DatabaseError, connection, transaction
from django.utils import timezone

from streams_app import Reject, Retry, Stream, signals
from streams_app.consumer import dispatcher
from streams_app.models import DeadLetter, OutboxEvent, ProcessedEvent, StoredEvent
from tests.probe.models import Effect, Note, Owner
from tests.world import on_postgres, publish_numbers
from tools.processes import wait_for


def test_unsubscribed_types_are_acknowledged(world):
    stream = world.declare(types=["order.*", "x?"])
    for n, kind in enumerate(["order.paid", "orders", "xy", "Order.paid"]):
        stream.publish(kind, {"n": n})
    world.burst()
    assert (world.effects(), world.pending(), ProcessedEvent.objects.count()) == ([0, 2], [], 2)


def test_a_retry_rolls_back_and_then_succeeds(world):
    world.declare().publish("t", {"n": 0, "fails": 2})
    world.burst()
    assert world.effects(column="attempt") == [3]
    assert not StoredEvent.objects.exists()


@pytest.mark.parametrize(
    ("error", "least", "most"), [(ValueError(), 80, 120), (Retry(after=500), 500, 500)]
)
def test_a_retry_waits_in_the_database_not_the_pel(world, error, least, most):
    def fail(event):
        raise error

    Stream("s").handler("t", group="g", backoff=[100])(fail)
    Stream("s").publish("t", {})
    world.burst()
    row = StoredEvent.objects.get()
    assert least - 5 <= (row.due_at - row.created_at).total_seconds() <= most + 5
    assert (row.attempts, row.state, world.pending()) == (1, "waiting", [])


def test_a_dead_letter_keeps_its_story_and_is_announced(world):
    event = world.declare(max_attempts=3, on_dead=True).publish("t", {"fails": 9}, business_id="b")
    world.burst()
    row = DeadLetter.objects.get()
    assert (row.attempts, row.error, row.business_id) == (3, "ValueError: failure 3", "b")
    assert row.cause.startswith("ValueError at tests.probe.script:")
    assert "in act" in row.traceback
    assert [note["attempt"] for note in row.attempt_history()] == [1, 2, 3]
    assert (world.effects(), world.effects("on_dead", "type")) == ([], ["ValueError"])
    (announcement,) = world.entries("s:dlq")
    expected = {"event_id": event.id, "group": "g", "reason": "ValueError: failure 3"}
    assert json.loads(announcement["data"]).items() >= expected.items()


def swallow_database_error(event):
    with suppress(DatabaseError):
        Owner.objects.create(name="taken")


def swallow_raw_error(event):
    with suppress(DatabaseError), connection.cursor() as cursor:
        cursor.execute("SELECT no_such_column")


def raising(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (swallow_database_error, "NotCommitted"),
        pytest.param(swallow_raw_error, "NotCommitted", marks=on_postgres),
        (lambda event: transaction.set_rollback(True), "NotCommitted"),
        (lambda event: Owner.objects.create(name="taken"), "IntegrityError"),
        (lambda event: Note.objects.create(owner_id=999), "IntegrityError"),
        (lambda event: sys.exit(3), "SystemExit"),
        (lambda event: connection.close(), "NotCommitted: The handler called connection.close()"),
        (raising(Reject("no\0\x1b[2J\ud800")), r"Reject: no\x00\x1b[2J\ud800"),
    ],
)
@pytest.mark.sampled(3)
def test_what_did_not_commit_is_not_processed(world, action, error):
    Owner.objects.create(name="taken")
    stream = Stream("s")

    @stream.handler("t", group="g", max_attempts=1)
    def handle(event):
        Effect.objects.create(group="g")
        stream.publish("follow-up", {})
        action(event)

    stream.publish("t", {})
    world.background()
    assert wait_for(DeadLetter.objects.first).error.startswith(error)
    assert (world.effects(), ProcessedEvent.objects.count()) == ([], 0)
    assert not OutboxEvent.objects.filter(type="follow-up").exists()


def test_a_failing_commit_hook_does_not_undo_or_repeat(world, caplog):
    @Stream("s").handler("t", group="g")
    def handle(event):
        Effect.objects.create(group="g", n=1)
        transaction.on_commit(raising(OSError("no mail")))

    Stream("s").publish("t", {})
    world.burst()
    assert (world.effects(), StoredEvent.objects.count()) == ([1], 0)
    assert "no mail" in caplog.text


@pytest.mark.parametrize(
    "fault", [raising(KeyError("oops")), lambda: Note.objects.create(owner_id=999)]
)
def test_on_deads_own_error_is_recorded_and_its_writes_undone(world, fault):
    def on_dead(event, error):
        Effect.objects.create(group="g")
        fault()

    Stream("s").handler("t", group="g", on_dead=on_dead)(raising(Reject("bad")))
    Stream("s").publish("t", {})
    world.burst()
    assert DeadLetter.objects.get().error.startswith("Reject: bad\non_dead also failed: ")
    assert (world.effects(), len(world.entries("s:dlq"))) == ([], 1)


def test_a_group_on_another_alias_keeps_everything_there(world):
    stream = world.declare(types=["second"], options={"using": "other"})
    stream.handler("first", group="g")(lambda event: stream.publish("second", {"n": 1}))
    stream.publish("first", {})
    world.burst()
    assert world.effects(using="other") == [1]
    assert (ProcessedEvent.objects.count(), ProcessedEvent.objects.using("other").count()) == (0, 2)
    assert OutboxEvent.objects.using("other").get().type == "second"


def test_an_async_handler_shares_the_transaction(world):
    stream = Stream("s")

    @stream.handler("t", group="g", backoff=[0])
    async def handle(event):
        await Effect.objects.acreate(group="g", n=event.attempt)
        await stream.apublish("follow-up", {})
        await asyncio.sleep(0)
        if event.attempt == 1:
            raise Retry

    stream.publish("t", {})
    world.burst()
    assert (world.effects(), OutboxEvent.objects.filter(type="follow-up").count()) == ([2], 1)


def test_without_atomic_there_is_no_transaction_and_the_dedup_row_follows_success(world):
    stream, seen = Stream("s"), []

    @stream.handler("t", group="g", atomic=False, backoff=[0])
    def handle(event):
        seen.append((connection.in_atomic_block, ProcessedEvent.objects.count()))
        Effect.objects.create(group="g", n=event.attempt)
        if event.attempt == 1:
            raise ValueError

    stream.publish("t", {}, business_id=1)
    stream.publish("t", {}, business_id=1)
    world.burst()
    assert (seen, world.effects(), ProcessedEvent.objects.count()) == ([(False, 0)] * 2, [1, 2], 1)


def test_start_new_skips_what_came_before_even_after_a_resend(world):
    world.declare(group="idle")
    stream = world.declare(options={"start": "new"})
    event = stream.publish("t", {"n": 0})
    wait_for(lambda: (timezone.now() - event.time).total_seconds() > 0.002)
    world.command("migrate", "-v0")
    stream.publish("t", {"n": 1})
    world.relay()
    world.flush()
    world.burst("--group", "g")
    assert world.effects() == [1]


def test_batches_share_a_transaction(world):
    stream, sizes = Stream("s"), []
    stream.handler("t", group="g", batch=40)(lambda events: sizes.append(len(events)))
    publish_numbers(stream, range(200), keys=7)
    world.relay()
    world.burst()
    assert (sum(sizes), max(sizes), ProcessedEvent.objects.count()) == (200, 40, 200)
    assert len(sizes) <= 10


def test_a_failed_batch_blames_only_the_bad_events_and_keeps_order(world):
    stream = world.declare(batch=50, max_attempts=3, options={"strict": False})
    events = [
        {
            "type": "t",
            "data": {"n": n, "fails": {7: 2, 31: 1}.get(n, 0)},
            "key": n % 5,
            "business_id": n,
        }
        for n in range(60)
    ]
    poison = {"type": "t", "data": {"fails": 9}, "key": 1, "business_id": "poison"}
    conflict = {**events[3], "data": {"n": -1}}
    stream.publish_many([*events[:20], events[2], poison, conflict, *events[20:], *events[40:45]])
    world.relay()
    world.burst()
    world.assert_in_order(60)
    assert dict(Effect.objects.filter(attempt__gt=1).values_list("n", "attempt")) == {7: 3, 31: 2}
    assert set(DeadLetter.objects.values_list("business_id", flat=True)) == {"poison", "3"}


def test_a_failed_batch_is_halved_however_long_it_took(world, monkeypatch):
    monkeypatch.setattr(dispatcher, "FRESH_FOR", 0.05)
    stream = world.declare(batch=4, max_attempts=1, function="take_100_ms_for_a_batch")
    publish_numbers(stream, range(3), keys=3)
    stream.publish("t", {"fails": 1})
    world.relay()
    world.burst()
    assert (world.effects(), DeadLetter.objects.count()) == ([0, 1, 2], 1)


def test_waiting_for_the_database_is_not_a_handlers_time(world):
    stream, latch = world.declare(group="slow", types=["slow"]), world.latch()
    world.declare(types=["t"], timeout=0.3, max_attempts=1)
    worker = world.worker()
    # On SQLite, a group could not start behind the slow handler's lock.
    stream.publish("t", {"n": 0})
    wait_for(lambda: world.effects() and not world.pending())
    stream.publish("slow", latch.data)
    latch.entered()
    world.redis().xadd("s", {"specversion": "1.0", "id": "e", "type": "t", "data": '{"n":1}'})
    wait_for(
        lambda: world.effects()[1:] or any(p["time_since_delivered"] > 900 for p in world.pending())
    )
    latch.open()
    world.wait_for_effects(2)
    assert "timeout" not in worker.log


def test_a_batch_never_jumps_over_its_own_keys_in_another_handler(world):
    world.declare(types=["single"])
    stream = world.declare(types=["batched"], batch=100)
    kinds = ["batched", "batched", "single"]
    stream.publish_many({"type": kinds[n % 3], "data": {"n": n}, "key": n % 4} for n in range(90))
    world.relay()
    world.burst()
    world.assert_in_order(90)


def test_each_outcome_sends_its_signal_and_a_bad_receiver_harms_nothing(world):
    seen = []
    names = ["processed", "duplicate", "skipped", "queued", "retrying", "dead"]
    receivers = {
        name: lambda sender, name=name, **kw: seen.append(
            (name, sender, kw["group"], kw["event"].business_id)
        )
        for name in names
    }
    for name, receiver in receivers.items():
        getattr(signals, f"event_{name}").connect(receiver)
    bad = lambda **kwargs: 1 / 0  # noqa: E731
    signals.event_processed.connect(bad)
    stream = world.declare(types=["t"], max_attempts=2, backoff=[3600], options={"strict": False})
    for kind, business_id, fails in [
        ("t", 1, 0),
        ("t", 1, 0),
        ("u", 2, 0),
        ("t", 3, 9),
        ("t", 4, 0),
    ]:
        stream.publish(kind, {"fails": fails}, business_id=business_id, key="k")
    world.burst()
    StoredEvent.objects.filter(business_id="3").update(due_at=0)
    world.burst()
    for name, receiver in receivers.items():
        getattr(signals, f"event_{name}").disconnect(receiver)
    signals.event_processed.disconnect(bad)
    expected = zip([*names, "processed"], "1124334", strict=True)
    assert sorted(seen) == sorted((name, "s", "g", business_id) for name, business_id in expected)


def test_an_on_dead_that_loses_its_connection_blocks_nothing(world):
    stream = world.declare(types=["t"])
    stream.handler("bad", group="g", on_dead=lambda *_: connection.close())(raising(Reject("bad")))
    stream.publish("bad", {})
    publish_numbers(stream, [0])
    world.background()
    world.wait_for_effects(1)
    assert "on_dead also failed" in wait_for(DeadLetter.objects.first).error
