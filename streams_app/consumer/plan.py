"""Decide, without touching anything, which events run now and in which batches."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from streams_app.consumer.delivery import Delivery, Run
from streams_app.consumer.outcome import Kind, Outcome, already_applied, in_its_turn, not_in_outbox
from streams_app.consumer.subscription import Subscription


@dataclass(frozen=True, kw_only=True)
class StoredState:
    """What is known about some deliveries besides themselves."""

    subscription: Subscription = field(default_factory=Subscription)
    identities: Collection[str] = ()
    """Those that have a row already."""
    occupied_queues: Collection[int] = ()
    applied: Collection[Delivery] = ()
    """Those known to be duplicates. The executor finds any others."""
    without_rows: Collection[Delivery] = ()
    """Those whose outbox has lost them."""
    void: Collection[Delivery] = ()
    """Those that were erased, or that their outbox will send again elsewhere."""
    busy_keys: Collection[bytes] = ()
    defers_all: bool = False

    def defers(self, delivery: Delivery) -> bool:
        if self.defers_all or (self.occupied_queues and delivery.queue in self.occupied_queues):
            return True
        if self.busy_keys and delivery.key in self.busy_keys:
            return True
        handler = delivery.handler
        return not delivery.error and (
            delivery.redelivered or not handler or bool(handler.debounce)
        )


class Plan(NamedTuple):
    outcomes: list[Outcome]
    """For the events that need no handler now."""
    runs: list[Run]


def plan(deliveries: Sequence[Delivery], state: StoredState) -> Plan:
    """`deliveries` are in stream order, and none has an earlier entry pending for its key."""
    skipped, stored, applied, orphans, rest = Run(), Run(), Run(), Run(), Run()
    for delivery in deliveries:
        if not state.subscription.wants(delivery) or delivery in state.void:
            skipped.append(delivery)
        elif state.identities and delivery.identity in state.identities:
            stored.append(delivery)
        elif delivery in state.applied:
            applied.append(delivery)
        elif delivery in state.without_rows:
            orphans.append(delivery)
        else:
            rest.append(delivery)
    # A key goes to its queue whole: an earlier event that failed later would end up behind.
    queues = {delivery.queue for delivery in rest if state.defers(delivery)}
    deferred = [delivery for delivery in rest if delivery.queue in queues] if queues else []
    rest = [delivery for delivery in rest if delivery.queue not in queues] if queues else rest
    outcomes = [
        Outcome(Kind.SKIPPED, skipped, "is not for this group"),
        Outcome(Kind.DUPLICATE, stored, "is already stored"),
        already_applied(applied),
        *map(not_in_outbox, orphans),
        in_its_turn(deferred),
    ]
    return Plan([outcome for outcome in outcomes if outcome.deliveries], batched(rest))


def _fact(delivery: Delivery) -> tuple[int, int] | None:
    """What no two events of a batch may share. None for an event that has to run alone."""
    row, handler = delivery.row, delivery.handler
    if delivery.dedup_row is None or handler is None:
        return None
    if row and (row.runs_alone or delivery.attempt > handler.max_attempts):
        return None
    return delivery.dedup_row[:2]


def may_be_debounced(delivery: Delivery) -> bool:
    """Not a retry, a replay or a suspect: someone is waiting for each of those to run."""
    row = delivery.row
    special = row is None or row.first_dead_at or row.apply_anyway or row.may_be_late or row.crashes
    return not special and delivery.attempt == 1 and delivery.dedup_row is not None


def _take_burst(run: Run, waiting: deque[Delivery]) -> None:
    """Claimed rows come queue by queue, so the rest of a burst is next."""
    first = run[0]
    while may_be_debounced(first) and waiting and may_be_debounced(other := waiting[0]):
        assert first.row is not None and other.row is not None
        if (other.queue, other.row.type, other.tenant) != (
            first.queue,
            first.row.type,
            first.tenant,
        ):
            return
        run.append(waiting.popleft())


def batched(deliveries: Sequence[Delivery]) -> list[Run]:
    """A batch passes over other events, but never over one with any of its own keys.

    It has one destination, and one tenant, so that a middleware can switch to its schema.
    """
    runs, waiting = [], deque(deliveries)
    while waiting:
        first = waiting.popleft()
        runs.append(run := [first])
        if first.handler and first.handler.debounce:
            _take_burst(run, waiting)
        size = first.handler and first.handler.batch
        if not size or not (fact := _fact(first)):
            continue
        size, owner = min(size, first.batch_limit or size), (first.tenant, first.named_destination)
        facts, passed, passed_keys = {fact}, Run(), set[bytes]()
        while waiting and len(run) < size:
            other = waiting.popleft()
            limit = min(size, other.batch_limit or size)
            fits = other.handler is first.handler and len(run) < limit
            fits = fits and (other.tenant, other.named_destination) == owner
            fact = _fact(other) if fits else None
            if fact and fact not in facts and not (passed_keys and other.key in passed_keys):
                run.append(other)
                facts.add(fact)
                size = limit
            else:
                passed.append(other)
                passed_keys.add(other.key)
        waiting.extendleft(reversed(passed))
    return runs
