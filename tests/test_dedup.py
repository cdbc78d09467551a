import pytest
from django.db import connection

from streams_app import Stream
from streams_app.models import DeadLetter, StoredEvent
from tests.world import publish_numbers


def test_each_group_applies_a_business_id_once(world, caplog):
    world.declare(group="other")
    stream = world.declare()
    stream.publish("t", {"n": 1, "a": 2}, business_id="x")
    stream.publish("t", {"a": 2, "n": 1}, business_id="x")
    stream.publish("t", {"n": 2}, business_id="X")
    stream.publish("t", {"n": 3}, business_id="x ")
    stream.publish("u", {"n": 4}, business_id="x")
    world.burst()
    assert world.effects() == world.effects("other") == [1, 2, 3, 4]
    assert (world.pending(), StoredEvent.objects.count()) == ([], 0)
    assert caplog.text.count("duplicate s/g t x ") == 1
    assert caplog.text.count("processed s/g ") == 4


def test_different_data_is_a_conflict_and_replay_applies_it_anyway_once(world):
    stream = world.declare(on_dead=True)
    stream.publish("t", {"n": 1}, business_id="x")
    stream.publish("t", {"n": 2}, business_id="x")
    world.burst()
    assert (world.effects(), world.effects("on_dead")) == ([1], [])
    assert "different data" in DeadLetter.objects.get().error
    world.command("stream_dlq", "replay", "--all")
    world.burst()
    world.redis().xgroup_destroy("s", "g")
    world.burst()
    assert (world.effects(), DeadLetter.objects.count()) == ([1, 2], 0)


def test_once_per_ignores_type_and_data_but_needs_its_value(world):
    stream = world.declare(types=["a", "b"], once_per="order")
    world.declare(types=["c"], once_per="order")
    for n, (kind, order) in enumerate(
        [("a", 1), ("b", 1), ("a", "1"), ("c", 1), ("b", 2), ("a", None)]
    ):
        stream.publish(kind, {"n": n, "order": order})
    world.burst()
    assert world.effects() == [0, 3, 4]
    assert "once_per field 'order' is missing" in DeadLetter.objects.get().error


@pytest.mark.parametrize("handler", [{}, {"batch": 5}, {"atomic": False}])
@pytest.mark.parametrize(
    ("before", "after"),
    [(["a", "b"], ["b", "a"]), (["b"], ["c", "b"]), (["b"], ["*"]), (["a", "b"], ["c", "a"])],
)
@pytest.mark.sampled(3)
def test_once_per_outlives_a_change_of_types(world, handler, before, after):
    world.declare(types=before, once_per="order", **handler).publish("b", {"n": 0, "order": 1})
    world.burst()
    world.forget_declarations()
    stream = world.declare(types=after, once_per="order", **handler)
    for n, order in ((1, 1), (2, 2)):
        stream.publish(after[0].replace("*", "c"), {"n": n, "order": order})
    world.burst()
    assert world.effects() == [0, 2]


def test_a_type_that_moves_leaves_its_old_handlers_values_behind(world):
    world.declare(types=["a", "b"], once_per="order").publish("b", {"n": 0, "order": 1})
    world.burst()
    world.forget_declarations()
    world.declare(types=["a"], once_per="order").publish("a", {"n": 1, "order": 1})
    world.declare(types=["c", "b"], once_per="order").publish("c", {"n": 2, "order": 1})
    world.burst()
    assert world.effects() == [0, 2]


def test_a_type_that_moves_does_not_run_again_for_a_value_that_it_has_had(world):
    world.declare(types=["a", "b"], once_per="order").publish("b", {"n": 0, "order": 1})
    world.burst()
    world.forget_declarations()
    world.declare(types=["a"], once_per="order")
    stream = world.declare(types=["b"], once_per="order")
    for n, order in ((1, 1), (2, 2)):
        stream.publish("b", {"n": n, "order": order})
    world.burst()
    assert world.effects() == [0, 2]


def test_once_per_values_belong_to_one_group(world):
    world.declare(once_per="order").publish("t", {"n": 0, "order": 1})
    world.burst()
    world.declare(group="later", once_per="order")
    world.burst()
    assert world.effects() == world.effects("later") == [0]


def test_a_business_id_is_not_taken_for_a_once_per_value(world):
    world.declare().publish("t", {"n": 0, "order": 2}, business_id=1)
    world.burst()
    world.forget_declarations()
    world.declare(once_per="order").publish("t", {"n": 1, "order": 1})
    world.burst()
    assert world.effects() == [0, 1]


def test_once_per_may_be_a_function(world):
    stream, seen = Stream("s"), []
    stream.handler("t", group="g", once_per=lambda e: (e.data["a"], e.data["b"]))(seen.append)
    for data in ({"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 0}, {"a": 1, "b": 3}, {}):
        stream.publish("t", data)
    world.burst()
    assert [event.data["b"] for event in seen] == [2, 3]
    assert DeadLetter.objects.get().error == "KeyError: 'a'"


def test_a_database_error_in_once_per_is_the_events_own(world):
    stream = world.declare(types=["t"])
    stream.handler("bad", group="g", once_per=lambda _: connection.cursor().execute("nonsense"))(
        print
    )
    stream.publish("bad", {})
    publish_numbers(stream, [0])
    world.burst()
    assert (world.effects(), DeadLetter.objects.get().type) == ([0], "bad")
