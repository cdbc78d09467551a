"""Planning, ordering and pacing are pure, so these tests need no servers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streams_app.consumer import dedup
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.outcome import Kind
from streams_app.consumer.pacing import BusyKeys, Pace
from streams_app.consumer.plan import StoredState, plan
from streams_app.consumer.stream.ordering import in_order
from streams_app.consumer.subscription import Start, Subscription
from streams_app.core.declarations import Group, Handler, StreamOptions
from streams_app.core.entries import Entry
from streams_app.core.message import Message
from streams_app.models import StoredEvent

pytestmark = pytest.mark.once
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def handler(event_type, batch):
    defaults = {"once_per": None, "max_attempts": 2, "backoff": (0,), "timeout": 1, "on_dead": None}
    return Handler(function=print, types=(event_type,), batch=batch, atomic=True, **defaults)


GROUP = Group(
    stream=StreamOptions(name="s"),
    name="g",
    handlers=[handler("single", None), handler("batched", 3)],
)


def deliveries(*events):
    """Each event is (type, key), or (type, key, business ID). Its number is its time."""
    made = []
    for n, (event_type, key, *business_id) in enumerate(events):
        message = Message(f"e{n}", event_type, key, *business_id or [f"b{n}"], n, "{}", "", "us")
        made.append(Delivery(GROUP, Entry(-1, f"1-{n}", message.to_fields(f"token:{n}"))))
    dedup.prepare(made)
    return made


def numbers(some):
    return [delivery.message.time for delivery in some]


def shown(planned):
    outcomes = [(outcome.kind, numbers(outcome.deliveries)) for outcome in planned.outcomes]
    return outcomes, [numbers(run) for run in planned.runs]


def test_a_batch_passes_over_other_keys_but_not_its_own():
    events = [("batched", "a"), ("single", "b"), ("batched", "b"), ("batched", "a")]
    assert shown(plan(deliveries(*events), StoredState())) == ([], [[0, 3], [1], [2]])


def test_a_batch_holds_a_business_id_once_and_no_retry():
    events = deliveries(("batched", "a", "x"), ("batched", "b", "x"), ("batched", "c"))
    assert shown(plan(events, StoredState()))[1] == [[0, 2], [1]]
    events[2].row = StoredEvent(attempts=2, cause="ValueError")
    assert shown(plan(events, StoredState()))[1] == [[0], [1], [2]]


def test_a_key_is_deferred_whole_when_one_of_its_events_must_be():
    events = deliveries(("single", "a"), ("single", "b"), ("single", "a"), ("single", "c"))
    events[2].redelivered = True
    planned = plan(events, StoredState(busy_keys={b"c"}))
    assert shown(planned) == ([(Kind.DEFERRED, [0, 2, 3])], [[1]])


def test_what_the_group_does_not_want_is_skipped_and_what_a_newer_release_wants_is_kept():
    events = deliveries(("single", "a"), ("other", "b"), ("newer", "c"), ("single", "d"))
    state = StoredState(
        subscription=Subscription(start=Start(1, {"token": 0}), other_types=["new*"])
    )
    assert shown(plan(events, state)) == ([(Kind.SKIPPED, [0, 1]), (Kind.DEFERRED, [2])], [[3]])


EVENTS = st.lists(
    st.tuples(
        st.sampled_from(["single", "batched", "batched", "other", "newer"]),
        st.sampled_from("abcd"),
        st.sampled_from("0123456789"),
    ),
    max_size=25,
)
PLACES = st.sets(st.integers(0, 24), max_size=3)


@seeded
@given(EVENTS, PLACES, PLACES, PLACES)
def test_any_plan_places_each_event_once_and_keeps_each_keys_order(
    events, redelivered, stored, occupied
):
    made = deliveries(*events)
    for place, delivery in enumerate(made):
        delivery.redelivered = place in redelivered
    state = StoredState(
        subscription=Subscription(other_types=["newer"]),
        identities={d.identity for place, d in enumerate(made) if place in stored},
        occupied_queues={d.queue for place, d in enumerate(made) if place in occupied},
    )
    outcomes, runs = plan(made, state)
    for run in runs:
        assert len({d.handler for d in run}) == 1 and len(run) <= (run[0].handler.batch or 1)
        assert len({d.message.business_id for d in run}) == len(run)
        assert not any(d.redelivered or d.queue in state.occupied_queues for d in run)

    # What is stored runs after all that is not.
    settled = [d for o in outcomes if o.kind is not Kind.DEFERRED for d in o.deliveries]
    queued = [d for o in outcomes if o.kind is Kind.DEFERRED for d in o.deliveries]
    in_turn = [*(d for run in runs for d in run), *queued]
    assert sorted(numbers([*settled, *in_turn])) == list(range(len(made)))
    for key in (b"a", b"b", b"c", b"d"):
        own = numbers(d for d in in_turn if d.key == key)
        assert own == sorted(own)


HOLDERS = st.sampled_from(["ours"] * 4 + ["theirs", "theirs", "deleted"])


@seeded
@given(st.lists(st.tuples(HOLDERS, st.sampled_from("abc")), max_size=12))
def test_an_entry_is_ready_exactly_when_nothing_earlier_could_have_its_key(entries):
    made = deliveries(*(("single", key) for _, key in entries))
    held, others, free = [], {}, []
    for (holder, _), delivery in zip(entries, made, strict=True):
        if holder == "ours":
            held.append(delivery)
            free += [] if {delivery.key, None} & set(others.values()) else [delivery]
        else:
            others[delivery.entry.id] = None if holder == "deleted" else delivery.key
    assert in_order(held, others) == free


@pytest.mark.parametrize(("seconds_each", "busy"), [(0.02, {b"hot"}), (0.0005, set())])
def test_a_key_is_busy_once_a_slow_handler_has_spent_half_a_second_on_it(seconds_each, busy):
    keys = BusyKeys(concurrency=1)
    for n, delivery in enumerate(deliveries(*[("single", "hot"), ("single", "x")])):
        for _ in range(10 if n else 2000):
            keys.note_run([delivery], seconds_each, now=1)
    assert keys.keys == busy


def test_what_is_taken_grows_gradually_to_a_tenth_of_a_second_of_whole_batches():
    pace, counts = Pace(GROUP, concurrency=1), []
    for seconds_each in (0.001, 0.001, 0.001, 0.001, 1):
        pace.note(10, 10 * seconds_each)
        counts.append(pace.room(hunger=1, waiting=0))
    assert counts == [12, 48, 99, 99, 3]
