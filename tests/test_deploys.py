"""A deploy repeats nothing."""

from functools import partial

import pytest
from django.core.management import CommandError

from streams_app import Stream
from streams_app.consumer import dedup
from streams_app.consumer.delivery import Delivery
from streams_app.core.declarations import registry
from streams_app.core.entries import Entry
from streams_app.models import StoredEvent
from streams_app.outbox.write import new_message
from tests.probe.script import act
from tests.world import publish_numbers


def release(world, name, types=("t",), **options):
    """Whatever the group's name, its effects are labelled `g`."""
    world.forget_declarations()
    stream = Stream("s")
    stream.group(name, **options)
    stream.handler(*types, group=name, backoff=[3600])(partial(act, group="g", using="default"))
    world.command("migrate", "-v0")
    return stream


@pytest.mark.parametrize("types", [["t"], ["t", "u"], ["*"]])
def test_a_new_group_in_an_old_ones_place_is_refused_until_it_is_adopted(world, types):
    publish_numbers(release(world, "old"), range(3))
    world.burst()
    release(world, "new", types)
    with pytest.raises(CommandError, match=r"renamed_from='old'.*stream_group adopt s new"):
        world.burst()
    assert "renamed_from" in world.problems()["refused"]["remedy"]
    assert world.effects() == [0, 1, 2]
    world.command("stream_group", "adopt", "s", "new")
    world.burst()
    assert world.effects() == [0, 1, 2] * 2


def test_other_groups_are_served_meanwhile(world):
    release(world, "old")
    stream = release(world, "new")
    publish_numbers(world.declare("other", "h"), range(3))
    publish_numbers(stream, range(3))
    with pytest.raises(CommandError, match="renamed_from"):
        world.burst()
    assert (world.effects(), world.effects("h")) == ([], [0, 1, 2])
    world.background()
    world.command("stream_group", "adopt", "s", "new")
    world.wait_for_effects(3)


@pytest.mark.parametrize(("types", "start"), [(["u"], "oldest"), (["t"], "new")])
def test_a_group_that_would_repeat_nothing_needs_no_word(world, types, start):
    publish_numbers(release(world, "old"), range(3))
    world.burst()
    release(world, "new", types, start=start).publish(types[0], {"n": 3})
    world.burst()
    assert world.effects() == [0, 1, 2, 3]


def test_a_renamed_group_inherits_position_memory_and_stored_events(world, admin_client):
    stream, fix = release(world, "old"), world.latch()
    stream.publish("t", {"n": 0}, business_id="once")
    stream.publish("t", {"n": 1, "fails": 1})
    stream.publish("t", {"n": 2, "broken_until": str(fix.path)})
    world.burst()
    stream = release(world, "new", renamed_from="old")
    stream.publish("t", {"n": 0}, business_id="once")
    assert list(world.status()["streams"]["s"]["groups"]) == ["new"]
    assert "s/new" in world.command("stream_dlq", "list", "--group", "new")
    for page in ("deadletter/?group=new", "deadletter/causes/?group=new", "failedevent/"):
        assert "s/new" in admin_client.get(f"/admin/streams_app/{page}").text
    fix.open()
    world.command("stream_dlq", "replay", "--all", "--group", "s/new")
    StoredEvent.objects.update(due_at=0)
    world.burst()
    assert (world.effects(), world.problems()) == ([0, 1, 2], {})


def test_it_may_be_renamed_again_or_rolled_back_and_may_drop_the_option(world):
    releases = [("a", None), ("b", "a"), ("b", None), ("c", "b"), ("b", "a"), ("a", None)]
    for n, (name, earlier) in enumerate(releases):
        publish_numbers(release(world, name, renamed_from=earlier), [n])
        world.burst()
    world.assert_in_order(len(releases))


def test_the_old_name_cannot_be_given_to_another_group(world):
    release(world, "old")
    release(world, "new", renamed_from="old")
    release(world, "new")
    world.declare(group="old")
    with pytest.raises(CommandError, match="was once named 'old'"):
        world.burst("--group", "old")


@pytest.mark.parametrize("after", [["settled", "paid"], ["settled"], ["*"]])
def test_old_and_new_workers_file_a_once_per_value_under_one_name(world, after):
    """Only then does the unique index keep one from applying what the other is applying."""

    def unique_columns(types, event_type):
        world.forget_declarations()
        world.declare(types=types, once_per="order")
        world.burst()
        entry = Entry(-1, "1-1", new_message(event_type, {"order": 1}).to_fields())
        return dedup.row_of(Delivery(registry.groups()[0], entry))[:2]

    old = unique_columns(["paid"], "paid")
    assert unique_columns(after, "settled") == old == unique_columns(["paid"], "paid")


def test_an_old_worker_knows_what_a_new_one_has_applied(world):
    def deploy(*types):
        world.forget_declarations()
        return world.declare(types=types, once_per="order")

    deploy("paid")
    world.burst()
    deploy("settled", "paid").publish("settled", {"n": 0, "order": 1})
    world.burst()
    deploy("paid").publish("paid", {"n": 1, "order": 1})
    world.burst()
    assert world.effects() == [0]


@pytest.mark.parametrize("producer", ["ours", "another"])
def test_a_new_start_does_not_trust_the_producers_clock(world, monkeypatch, producer):
    def publish(n):
        if producer == "another":
            fields = {"specversion": "1.0", "id": n, "type": "t", "time": "2020-01-01T00:00:00Z"}
            return world.redis().xadd(
                "s", {**fields, "data": f'{{"n":{n}}}'}, id="*" if n else "1-1"
            )
        with monkeypatch.context() as slow:
            slow.setattr("streams_app.core.clock.now", lambda: 10**15)
            return publish_numbers(Stream("s"), [n])

    publish(0)
    release(world, "g", start="new")
    publish(1)
    world.burst()
    assert world.effects() == [1]


def test_an_old_worker_keeps_a_newly_subscribed_type_for_the_new_one(world):
    def subscribe(*types):
        world.forget_declarations()
        return world.declare(types=types)

    subscribe("old")
    world.burst()
    subscribe("old", "new")
    world.command("migrate", "-v0")
    stream = subscribe("old")
    for n, kind in enumerate(["new", "old", "neither"]):
        stream.publish(kind, {"n": n}, key="k")
    world.burst()
    assert (world.effects(), StoredEvent.objects.count()) == ([], 2)
    subscribe("old", "new")
    world.background()
    world.wait_for_effects(2)
    assert (world.effects(), world.effects(column="attempt")) == ([0, 1], [1, 1])


def test_a_removed_subscription_is_no_longer_kept(world):
    world.declare(types=["a", "b"])
    world.burst()
    world.forget_declarations()
    world.declare(types=["a"]).publish("b", {})
    world.burst()
    assert (world.effects(), StoredEvent.objects.count(), world.pending()) == ([], 0, [])
