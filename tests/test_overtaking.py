"""Nothing overtakes by default: not past a dead letter, and not in a replay."""

import pytest

from streams_app import Reject, Stream
from streams_app.models import DeadLetter, OperatorAction, ProcessedEvent, StoredEvent
from tests.world import publish_numbers, several_writers
from tools.processes import wait_for


@pytest.mark.parametrize(
    ("strict", "held"),
    [
        (None, {"error"}),
        (True, {"error", "reject", "on_dead", "conflict", "undecodable"}),
        (False, set()),
    ],
)
def test_which_dead_letters_hold_their_key(streams, strict, held):
    stream = Stream("s")
    stream.group("g", strict=strict)

    def reject(event):
        raise Reject("no")

    stream.handler("error", group="g")(lambda event: 1 / 0)
    stream.handler("on_dead", group="g", on_dead=lambda *_: None)(lambda event: 1 / 0)
    stream.handler("reject", group="g")(reject)
    stream.handler("later", "conflict", group="g")(id)
    for kind in ("error", "reject", "on_dead"):
        stream.publish(kind, {}, key=kind)
    for n in range(2):
        stream.publish("conflict", {"n": n}, business_id="b", key="conflict")
    streams.deliver_entry(stream, {"specversion": "1.0", "subject": "undecodable"})
    keys = set(DeadLetter.objects.values_list("key", flat=True))
    for key in keys:
        stream.publish("later", {}, key=key)
    assert len(keys) == 5
    assert keys - {outcome.event.key for outcome in streams.drain().processed} == held


@pytest.fixture
def rejected(world):
    """Events 0 to 3 are dead letters on keys 0 and 1. Event 4 has overtaken those of key 0."""
    stream, fix = world.declare(), world.latch()
    publish_numbers(stream, range(4), keys=2, broken_until=str(fix.path))
    publish_numbers(stream, [4], keys=2)
    world.burst()
    fix.open()
    return stream


def test_an_overtaken_event_is_replayed_only_when_asked_and_the_others_go_ahead(world, rejected):
    dry = world.command("stream_dlq", "replay", "--all", "--dry-run")
    assert ("Would replay 2 " in dry, "Left 2." in dry) == (True, True)
    assert "--out-of-order" in world.command("stream_dlq", "replay", "--all")
    world.burst()
    assert (world.effects(), DeadLetter.objects.count()) == ([4, 1, 3], 2)
    assert "Replayed 2 " in world.command("stream_dlq", "replay", "--all", "--out-of-order")
    world.burst()
    assert world.effects() == [4, 1, 3, 0, 2]
    assert OperatorAction.objects.latest("id").action == "replay out of order"


@pytest.mark.parametrize(("order", "applied"), [("id", [1, 3]), ("-id", [3])])
def test_an_earlier_replay_overtakes_nothing_but_a_later_one_does(world, rejected, order, applied):
    for row in DeadLetter.objects.filter(key="k1").order_by(order):
        world.command("stream_dlq", "replay", row.id)
        world.burst()
    assert world.effects(key="k1") == applied


def test_a_conflict_that_was_applied_anyway_overtakes(world):
    stream, fix = world.declare(), world.latch()
    for n, (name, extra) in enumerate(
        [("x", {}), ("y", {"broken_until": str(fix.path)}), ("x", {})]
    ):
        stream.publish("t", {"n": n, **extra}, key="k", business_id=name)
    world.burst()
    fix.open()
    for name in "xy":
        world.command("stream_dlq", "replay", DeadLetter.objects.get(business_id=name).id)
        world.burst()
    assert (world.effects(), DeadLetter.objects.count()) == ([0, 2], 1)


def test_a_dead_letter_older_than_the_records_counts_as_overtaken(world, rejected):
    DeadLetter.objects.filter(key="k0").update(first_dead_at=0)
    ProcessedEvent.objects.all().delete()
    assert "Left 2." in world.command("stream_dlq", "replay", "--all")


@several_writers
def test_a_replay_does_not_run_if_a_running_event_overtakes_it_meanwhile(world, rejected):
    running = world.latch()
    publish_numbers(rejected, [5], keys=2, **running.data)
    world.background(threads=2)
    running.entered()
    assert "Replayed 2 " in world.command("stream_dlq", "replay", "--all", "--key", "k1")
    replayed_at = StoredEvent.objects.filter(key="k1").earliest("id").due_at
    wait_for(StoredEvent.objects.filter(key="k1", due_at__gt=replayed_at).exists)
    running.open()
    wait_for(lambda: DeadLetter.objects.filter(error__startswith="Overtaken").count() == 2)
    publish_numbers(rejected, [7], keys=2)
    wait_for(lambda: 7 in world.effects())
    assert world.effects(key="k1") == [5, 7]


def test_in_an_unordered_group_nothing_counts_as_overtaken(world):
    stream, fix = world.declare(options={"ordered": False}), world.latch()
    publish_numbers(stream, [0], broken_until=str(fix.path))
    publish_numbers(stream, [1])
    world.burst()
    fix.open()
    world.command("stream_dlq", "replay", "--all")
    world.burst()
    assert world.effects() == [1, 0]


def test_status_says_how_many_keys_wait_for_a_dead_letter(world):
    publish_numbers(world.declare(max_attempts=1), range(4), keys=2, fails=1)
    world.burst()
    assert "later events of 2 keys wait" in world.command("stream_status")
