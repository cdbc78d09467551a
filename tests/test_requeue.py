"""Whatever comes back into a group takes its original place, or waits for an operator's choice."""

import time
from datetime import UTC, datetime

import pytest
from django.core.management import CommandError
from django.db.models import F

from streams_app import Stream, context
from streams_app.consumer.stored import regrouping
from streams_app.core.declarations import registry
from streams_app.db import catalog
from streams_app.errors import GroupInUse
from streams_app.models import DeadLetter, ProcessedEvent, StoredEvent
from streams_app.operations import dead_letters, waiting
from streams_app.runtime import naming
from tests.probe.models import Effect, Item
from tests.test_audit import audit
from tests.world import publish_numbers, several_writers
from tools.processes import wait_for

REPLAY = ("stream_replay", "s", "g", "--since", "1h")
REAPPLY = (*REPLAY, "--reapply")


def now():
    return datetime.now(UTC).isoformat()


def deploy(world, **declaration):
    world.forget_declarations()
    stream = world.declare(**declaration)
    world.command("migrate", "-v0")
    return stream


@pytest.mark.parametrize("first", ["reapply", "dead letter"])
def test_a_reapply_goes_ahead_of_a_dead_letter_and_of_what_waits_behind_that(world, first):
    stream = world.declare(max_attempts=1)
    for n in (1, 2, 3, 4):
        publish_numbers(stream, [n], fails=int(n == 3))
    world.burst()
    deploy(world, function="take_20_ms")
    commands = [REAPPLY, ("stream_dlq", "replay", "--all")]
    for command in commands if first == "reapply" else commands[::-1]:
        world.command(*command)
    world.burst()
    assert world.effects() == [1, 2, 1, 2, 3, 4]
    assert "Everything is accounted for" in world.command("stream_audit")


@pytest.mark.parametrize("handler", [{"batch": 4}, {"atomic": False}, {"once_per": "n"}])
def test_a_reapply_keeps_order_with_concurrency_partitions_and_tenants(world, handler):
    options = {"concurrency": 4, "strict": True}
    stream, fix = world.declare(stream={"partitions": 2}, options=options, **handler), world.latch()
    for n in range(12):
        with context(tenant=f"t{n % 2}"):
            publish_numbers(
                stream, [n], keys=3, **{"broken_until": str(fix.path)} if n == 6 else {}
            )
    world.burst()
    assert audit(world)["groups"][0]["order"]["keys_out_of_order"] == 0
    Effect.objects.all().delete()
    fix.open()
    world.command(*REAPPLY)
    world.command("stream_dlq", "replay", "--all")
    world.burst()
    world.assert_in_order(12)
    assert "Everything is accounted for" in world.command("stream_audit")


def test_a_rejected_event_keeps_its_place_among_reapplied_ones(world):
    stream, fix = world.declare(), world.latch()
    publish_numbers(stream, [0, 1])
    publish_numbers(stream, [2], broken_until=str(fix.path))
    world.burst()
    fix.open()
    world.command(*REAPPLY)
    world.burst()
    assert "Replayed 1 " in world.command("stream_dlq", "replay", "--all")
    world.burst()
    assert world.effects() == [0, 1, 0, 1, 2]


def test_a_reapply_that_would_end_on_an_older_event_needs_out_of_order(world):
    stream = world.declare()
    publish_numbers(stream, [0, 1], keys=2)
    until = now()
    publish_numbers(stream, [2], keys=2)
    world.burst()
    report = world.command(*REAPPLY, "--until", until)
    assert "Queued 1 " in report and "Left 1. Later events" in report and "--out-of-order" in report
    world.burst()
    assert world.effects() == [0, 1, 2, 1]
    world.command(*REAPPLY, "--until", until, "--out-of-order")
    world.burst()
    assert world.effects(key="k0") == [0, 2, 0]


def test_a_reapply_passes_another_producers_later_event_only_if_redis_has_it(world):
    publish_numbers(world.declare(), [0])
    world.relay()
    foreign = {"specversion": "1.0", "id": "x", "type": "t", "subject": "k0", "data": '{"n": 1}'}
    world.redis().xadd("s", foreign)
    world.burst()
    assert "Queued 2 " in world.command(*REAPPLY)
    world.burst()
    world.redis().xtrim("s", maxlen=0)
    assert "Left 1." in world.command(*REAPPLY)
    world.burst()
    assert world.effects() == [0, 1, 0, 1]


@several_writers
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_reapply_takes_in_an_event_that_was_running_meanwhile(world, is_stored):
    stream, latch = world.declare(max_attempts=1), world.latch()
    publish_numbers(stream, [0, 1])
    publish_numbers(stream, [-1] * is_stored, fails=1)
    world.burst()
    publish_numbers(stream, [2], **latch.data)
    if is_stored:
        world.burst()
        world.command("stream_dlq", "discard", "--all")
    world.background(threads=2)
    latch.entered()
    assert "Queued 2 " in world.command(*REAPPLY)
    queued_at = StoredEvent.objects.order_by("place").first().due_at
    wait_for(StoredEvent.objects.filter(requeued="reapply", due_at__gt=queued_at).exists)
    latch.open()
    world.wait_for_effects(6)
    assert world.effects() == [0, 1, 2, 0, 1, 2]


def test_a_reapplied_event_that_is_rejected_is_overtaken_by_the_rest(world):
    stream, fix = world.declare(), world.latch()
    fix.open()
    publish_numbers(stream, [0], broken_until=str(fix.path))
    publish_numbers(stream, [1])
    world.burst()
    fix.path.unlink()
    world.command(*REAPPLY)
    world.burst()
    fix.open()
    assert "Left 1." in world.command("stream_dlq", "replay", "--all")
    assert world.effects() == [0, 1, 1]


def test_a_reapply_keeps_an_operators_edit(world):
    publish_numbers(world.declare(max_attempts=1), [0], fails=1)
    world.burst()
    dead_letters.edit_and_replay(DeadLetter.objects.get(), '{"n": 7}', "ada")
    world.burst()
    world.command(*REAPPLY)
    world.burst()
    assert (world.effects(), StoredEvent.objects.get().state) == ([7, 7], "resolved")


@pytest.fixture
def skipped(world):
    """Of one key, the group has skipped event 0, applied 1, and then subscribed to both."""
    stream = world.declare(types=["b"])
    world.declare(group="slow")
    world.command("migrate", "-v0")
    stream.publish("a", {"n": 0}, key="k")
    stream.publish("b", {"n": 1}, key="k")
    world.burst("--group", "g")
    stream.publish("a", {"n": 2}, key="k")  # This one it has yet to read.
    world.relay()
    world.forget_declarations()
    world.declare(group="slow")
    world.declare(types=["a", "b"])
    world.command("migrate", "-v0")


@pytest.mark.parametrize("loss", ["flush", "two flushes", "group", "entry"])
@pytest.mark.sampled(3)
def test_what_a_group_has_skipped_stays_skipped_when_it_comes_again(world, skipped, loss):
    if loss == "group":
        world.redis().xgroup_destroy("s", "g")
    elif loss == "entry":
        world.redis().xdel("s", world.redis().xrange("s")[0][0])
    for _ in range({"flush": 1, "two flushes": 2}.get(loss, 0)):
        world.flush()
        world.relay()
    world.burst("--group", "g")
    assert world.effects() == [1, 2]


def test_what_was_skipped_stays_skipped_when_a_flush_meets_a_change_of_partitions(world, skipped):
    world.forget_declarations()
    world.declare(group="slow", stream={"partitions": 2})
    world.declare(types=["a", "b"], stream={"partitions": 2})
    world.command("migrate", "-v0")
    world.flush()
    world.burst()
    assert (world.effects(), world.effects("slow")) == ([1, 2], [0, 1, 2])


@pytest.mark.parametrize(
    ("options", "effects", "late"),
    [([], [1, 2], 0), (["--reapply"], [1, 2, 0, 1, 2], 1), (["--out-of-order"], [1, 2, 0], 1)],
)
def test_a_replay_of_what_was_skipped_before_later_events(world, skipped, options, effects, late):
    world.burst("--group", "g")
    assert ("Left 1." in world.command(*REPLAY, *options)) == (not options)
    world.burst("--group", "g")
    order = next(group for group in audit(world)["groups"] if group["group"] == "g")["order"]
    assert (world.effects(), order["keys_out_of_order"], order["late_by_choice"]) == (
        effects,
        0,
        late,
    )


def test_a_replay_leaves_what_redis_has_lost_to_come_in_its_turn(world):
    stream = world.declare()
    world.burst()
    publish_numbers(stream, [0])
    since = now()
    publish_numbers(stream, [1])
    world.relay()
    world.flush()
    assert "Queued 0 " in world.command("stream_replay", "s", "g", "--since", since)
    world.burst()
    assert world.effects() == [0, 1]


@pytest.mark.parametrize("skew", [60, -60])
def test_no_hosts_clock_decides_what_is_overtaken(world, monkeypatch, skew):
    stream, fix, real = world.declare(), world.latch(), time.time_ns
    publish_numbers(stream, [0, 1], keys=2)
    world.burst()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: real() + skew * 10**9)
        publish_numbers(stream, [2, 3], keys=2, broken_until=str(fix.path))
        world.burst()
    publish_numbers(stream, [4], keys=2)
    world.burst()
    fix.open()
    world.command("stream_dlq", "replay", "--all")
    world.burst()
    assert (world.effects(key="k0"), world.effects(key="k1")) == ([0, 4], [1, 3])


def test_a_slow_producers_clock_does_not_put_its_event_before_a_delayed_one(world, monkeypatch):
    stream, real = world.declare(), time.time_ns
    due = stream.publish("t", {"n": 0}, key="k", delay=0.05).time
    wait_for(lambda: datetime.now(UTC) > due)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: real() - 60 * 10**9)
        stream.publish("t", {"n": 1}, key="k")
    world.burst()
    assert world.effects() == [0, 1]


def test_an_entry_that_a_mended_decoder_can_read_is_checked_under_its_key(world):
    def decode(fields):
        if fields[b"n"] == b"0" and not mended:
            raise KeyError
        return {"type": "t", "key": "k", "data": {"n": int(fields[b"n"])}}

    mended = False
    world.declare(stream={"decoder": decode})
    for n in (0, 1):
        world.redis().xadd("s", {"n": n})
    world.burst()
    mended = True
    assert "Left 1." in world.command("stream_dlq", "replay", "--all")
    assert (world.effects(), DeadLetter.objects.get().key) == ([1], "k")


def test_a_tracked_row_keeps_its_order_whatever_tenant_saves_it(world):
    seen = []

    @Stream("tracked").handler("item.updated", group="g", backoff=[0.2])
    def handle(event):
        if event.data["status"] == "paid" and event.attempt == 1:
            raise ConnectionError
        seen.append(event.data["status"])

    item = Item.objects.create(code="a")
    with context(tenant="acme"):
        Item.objects.filter(id=item.id).update(status="paid")
    Item.objects.filter(id=item.id).update(status="refunded")
    wait_for(lambda: world.burst("--stream", "tracked") or len(seen) == 2)
    assert seen == ["paid", "refunded"]


@pytest.mark.parametrize("before", [{"keys_per_tenant": True}, {}])
def test_stored_events_keep_their_order_when_keys_per_tenant_changes(world, before):
    stream = world.declare(stream=before, backoff=[3600])
    for n, tenant in enumerate("abab"):
        stream.publish("t", {"n": n, "fails": int(n < 2)}, key="k", headers={"tenant": tenant})
    world.burst()
    stream = deploy(world, stream={"keys_per_tenant": not before}, function="take_20_ms")
    for n, tenant in enumerate("ab", 4):
        stream.publish("t", {"n": n}, key="k", headers={"tenant": tenant})
    StoredEvent.objects.exclude(due_at=None).update(due_at=0)
    world.burst()
    effects = world.effects()
    assert [n for n in effects if n % 2] == [1, 3, 5]
    assert effects == list(range(6)) if before else [n for n in effects if n % 2 == 0] == [0, 2, 4]


def test_a_change_of_keys_per_tenant_waits_for_the_workers_with_the_earlier_code(world, caplog):
    world.declare(stream={"keys_per_tenant": True})
    world.burst()
    old = naming.take_lowest_free("old", registry.groups())
    deploy(world).publish("t", {"n": 0})
    world.background()
    wait_for(lambda: "earlier code have stopped: old" in caplog.text)
    assert world.effects() == []
    old.release()
    world.wait_for_effects(1)


def test_a_rollback_finishes_with_queues_that_were_left_half_moved(world, monkeypatch):
    stream = world.declare(backoff=[3600])
    stream.publish("t", {"n": 0, "fails": 1}, key="k", headers={"tenant": "a"})
    world.burst()
    deploy(world, stream={"keys_per_tenant": True})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(regrouping.queues, "promote", lambda *arguments: 1 / 0)
        regrouping.regroup(*registry.groups())
    deploy(world).publish("t", {"n": 1}, key="k", headers={"tenant": "a"})
    world.burst()
    assert world.effects() == []
    StoredEvent.objects.exclude(due_at=None).update(due_at=0)
    world.burst()
    assert world.effects() == [0, 1]


def test_queues_stay_for_a_worker_with_the_earlier_code_that_has_just_started(world, monkeypatch):
    stream = world.declare(backoff=[3600])
    stream.publish("t", {"n": 0, "fails": 1}, key="k", headers={"tenant": "a"})
    world.burst()
    old, queue = naming.lease_on("old", registry.groups()), StoredEvent.objects.get().queue
    deploy(world, stream={"keys_per_tenant": True})
    look = catalog.workers_queuing_otherwise
    monkeypatch.setattr(catalog, look.__name__, lambda group: [look(group), old.acquire()][0])
    with pytest.raises(GroupInUse, match="have stopped: old"):
        regrouping.regroup(*registry.groups())
    assert StoredEvent.objects.get().queue == queue


def swap_dedup_rows(first, second):
    """As if a fault had applied them the other way round."""
    rows = ProcessedEvent.objects
    assert rows.filter(business_id=second).exists()
    rows.filter(business_id=first).update(
        id=F("id") + 10**6, processed_at=F("processed_at") + 10**6
    )


@pytest.mark.parametrize("handler", [{}, {"once_per": "name"}])
@pytest.mark.parametrize("is_resent", [False, True])
def test_the_audit_reports_a_key_that_was_applied_out_of_order(world, handler, is_resent):
    stream = world.declare(stream={"partitions": 2}, **handler)
    for n in range(6):
        stream.publish("t", {"n": n, "name": f"e{n}"}, key=f"k{n % 2}", business_id=f"e{n}")
    if is_resent:
        world.command("migrate", "-v0")
        world.relay()
        world.flush()
    world.burst()
    assert audit(world)["groups"][0]["order"]["checked"] == 6
    swap_dedup_rows("e2", "e4")
    with pytest.raises(CommandError, match="Keys with events out of order: 1"):
        world.command("stream_audit")
    (example,) = audit(world)["groups"][0]["order"]["examples"]
    assert (example["key"], example["business_id"]) == ("k0", "e2")


def test_the_audit_takes_a_batch_as_one_step_and_says_what_it_cannot_see(world):
    stream = world.declare(batch=100)
    world.declare(group="loose", options={"ordered": False})
    publish_numbers(stream, range(100))
    world.burst()
    world.redis().xadd("s", {"specversion": "1.0", "id": "x", "type": "t"})
    world.burst()
    world.redis().xtrim("s", maxlen=0)
    report = world.command("stream_audit")
    assert "s/g was not checked for order: 1 applied that neither an outbox" in report
    assert "s/loose was not checked for order: any event" in report
    assert "Everything is accounted for" in report


def test_a_reapply_that_was_given_up_leaves_nothing_behind(world):
    stream = world.declare()
    publish_numbers(stream, [0])
    world.burst()
    world.command(*REAPPLY)
    waiting.cancel_retries(StoredEvent.objects.all(), "ada")
    world.command("stream_dlq", "discard", "--all")
    publish_numbers(stream, [1])
    since = now()
    publish_numbers(stream, [2])
    world.burst()
    world.command("stream_replay", "s", "g", "--since", since, "--reapply")
    world.burst()
    assert world.effects() == [0, 1, 2, 2]


def test_an_event_does_not_overtake_itself(world):
    stream, fix = world.declare(), world.latch()
    publish_numbers(stream, [0], broken_until=str(fix.path))
    for _ in range(2):
        world.burst()
        fix.open()
        assert "Replayed 1 " in world.command("stream_dlq", "replay", "--all")
        world.burst()
        fix.path.unlink()
        world.command(*REAPPLY)
    assert world.effects() == [0, 0]


def test_a_replay_says_what_lies_ahead_of_the_group(world):
    publish_numbers(world.declare(), range(3))
    world.command("migrate", "-v0")
    world.relay()
    assert "Left 3 that the group has not finished reading" in world.command(*REPLAY)


@pytest.mark.parametrize(("keys_per_tenant", "out_of_order"), [(False, 1), (True, 0)])
def test_the_audit_knows_whether_tenants_share_a_key(world, keys_per_tenant, out_of_order):
    stream = world.declare(stream={"keys_per_tenant": keys_per_tenant})
    for tenant in "ab":
        stream.publish("t", {}, key="k", business_id=tenant, headers={"tenant": tenant})
    world.burst()
    swap_dedup_rows("a", "b")
    assert audit(world)["groups"][0]["order"]["keys_out_of_order"] == out_of_order
