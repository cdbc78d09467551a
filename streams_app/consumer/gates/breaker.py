"""Stop calling a destination that fails on every key, and probe until it works again.

Ten failures in a row may be an outage, or only a run of bad events. So probes begin with the
newest event, which lies behind such a run, and then sample the rest. A success lets its
neighbours run first.

A handler's destinations also share a breaker, for an outage that meets few keys of each. That one
stops no call. While it is open, a failed event waits and runs again, using no attempt.
"""

import logging
import math
import random
from collections.abc import Mapping, Sequence

from streams_app.consumer.delivery import Delivery, Run
from streams_app.consumer.failure import wait_asked_by
from streams_app.consumer.gates import states
from streams_app.consumer.outcome import Kind, Outcome, parked, waiting
from streams_app.consumer.stored.parking import Parking, Reason
from streams_app.core.declarations import Group
from streams_app.db import counters
from streams_app.db.clock import DatabaseNow
from streams_app.errors import Reject, Retry
from streams_app.models import HandlerState, StoredEvent

logger = logging.getLogger("streams_app")

Wait = StoredEvent.Wait
FAILURES_TO_OPEN = 10
FIRST_WAIT, LONGEST_WAIT = 1.0, 30.0
HOLDS = "breaker_holds"
_WOKEN_AT_ONCE, _MOST_REMEMBERED = 20, 100_000
_MARKS = {"opens": counters.BREAKER_OPENED, "closes": counters.BREAKER_CLOSED}
_GOLDEN_RATIO = (1 + 5**0.5) / 2
"""The fractions of its multiples spread evenly, however many are taken."""


def is_probe(delivery: Delivery) -> bool:
    return delivery.row is not None and delivery.row.waits_for == Wait.PROBE


def _has_failed(outcome: Outcome) -> bool:
    return bool(outcome.handler_failed and outcome.failure) and not isinstance(
        outcome.failure and outcome.failure.error, Reject
    )


def _asked_wait(outcome: Outcome) -> float:
    return wait_asked_by(outcome.failure.error if outcome.failure else None) or 0


def identities_of(delivery: Delivery) -> tuple[int, int]:
    return states.of_destination(delivery), states.of_all_destinations(states.of_handler(delivery))


def _counted_by(delivery: Delivery) -> tuple[int, ...]:
    return identities_of(delivery)[: 1 + bool(delivery.destination)]


class Breakers:
    """A group's. Only a failure, or news of one, makes them ask the database."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.failing: set[int] = set()
        """Those that have failed since their last success, as far as this worker has seen."""

    def lots(self, identity: int) -> tuple[Parking, Parking]:
        return Parking(self.group, identity, Reason.BREAKER), Parking(
            self.group, identity, Reason.PROBED
        )

    def see(self, state: HandlerState) -> None:
        if len(self.failing) > _MOST_REMEMBERED:
            self.failing.clear()
        (self.failing.add if state.failed_keys else self.failing.discard)(state.identity)

    def review(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Count how these runs ended. A failure while a breaker is open is not the event's."""
        if not (names := self._concerned(outcomes)):
            return list(outcomes)
        with states.locked(names) as found:
            review = _Review(found)
            reviewed = [review.of(o) if o.deliveries[0].handler else o for o in outcomes]
            review.save()
        for state in found.values():
            self.see(state)
        for identity, (near, waits_for) in review.closed.items():
            self._release(identity, near, waits_for)
        for level, state, news in review.news:
            to = f" to {state.destination}" if state.destination else ""
            logger.log(level, "The breaker of %s%s in %s %s", state.handler, to, self.group, news)
            if mark := _MARKS.get(news.partition(",")[0]):
                counters.add(*self.group.stored_as, mark)
        return reviewed

    def _concerned(self, outcomes: Sequence[Outcome]) -> dict[int, Delivery]:
        """A few failures that a success follows would leave no trace, so they need no row."""
        names: dict[int, Delivery] = {}
        in_a_row: dict[int, Run] = {}
        for outcome in outcomes:
            first = outcome.deliveries[0]
            if first.handler and (_has_failed(outcome) or is_probe(first)):
                own = _counted_by(first)
                for name in own:
                    in_a_row.setdefault(name, []).extend(outcome.deliveries)
                may_open = any(len(in_a_row[name]) >= FAILURES_TO_OPEN for name in own)
                if may_open or is_probe(first) or not self.failing.isdisjoint(own):
                    names |= dict.fromkeys(own, first)
            if outcome.kind is Kind.PROCESSED and (in_a_row or self.failing):
                for name in identities_of(first):
                    in_a_row.pop(name, None)
                    if name in self.failing:
                        names[name] = first
        for first in (delivery for failed in in_a_row.values() for delivery in failed):
            names |= dict.fromkeys(_counted_by(first), first)
        return names

    def _release(self, identity: int, near: int | None, waits_for: str | None) -> None:
        for lot in self.lots(identity):
            lot.wake_nearest_first(near, waits_for)
        states.let_go(identity, HOLDS, *self.lots(identity))

    def wake(self) -> float:
        """Make parked events due where it is time to probe. Return the seconds until it is."""
        rows, wait = states.of_group(self.group).filter(breaker_holds=True), math.inf
        for state in rows.annotate(now=DatabaseNow()).order_by("next_probe_at")[:_WOKEN_AT_ONCE]:
            if state.opened_at is None:  # Some were parked after whoever closed it released them.
                self._release(state.identity, None, None)
            elif state.next_probe_at > state.now:
                return min(wait, (state.next_probe_at - state.now).total_seconds())
            else:
                self._probe(state)
            wait = 0
        return wait

    def _probe(self, state: HandlerState) -> None:
        """Only one worker gets to. If it dies, another may try after the longest wait."""
        parking, probed = self.lots(state.identity)
        if not (ids := _next_probe(parking, probed, state.probes)):
            states.let_go(state.identity, HOLDS, parking, probed)
            return
        unchanged = states.rows([state.identity]).filter(next_probe_at=state.next_probe_at)
        if unchanged.update(next_probe_at=DatabaseNow(LONGEST_WAIT)):
            parking.wake(ids, Wait.PROBE)


def _next_probe(parking: Parking, probed: Parking, probes: int) -> list[int]:
    """Step further and further back, and then all over. Newcomers get three in four."""
    if not (oldest := parking.first_ids(1)):
        probed.merge_into(parking)
        oldest = parking.first_ids(1)
    newest = parking.first_ids(1, newest=True)
    is_newcomer = newest > probed.first_ids(1, newest=True)
    if not oldest or not newest or (is_newcomer and probes % 4 != 3):
        return newest
    span, step = newest[0] - oldest[0], 4 ** min(probes, 32) - 1
    back = step if step <= span else round(span * (probes * _GOLDEN_RATIO % 1))
    return parking.newest_up_to(newest[0] - back)


class _Review:
    """What some outcomes, in their order, do to the locked states."""

    def __init__(self, found: Mapping[int, HandlerState]) -> None:
        self.found = found
        self.closed: dict[int, tuple[int | None, str | None]] = {}
        """Each with the row whose neighbours run first, and how they are marked."""
        self.news: list[tuple[int, HandlerState, str]] = []
        self._changed: set[HandlerState] = set()

    def of(self, outcome: Outcome) -> Outcome:
        first = outcome.deliveries[0]
        own, shared = (self.found.get(identity) for identity in identities_of(first))
        if outcome.kind is Kind.PROCESSED:
            for state in filter(None, (own, shared)):
                self._succeed(state, first, releases=state is own)
        elif own and _has_failed(outcome):
            return self._fail(outcome, own, shared if first.destination else None)
        elif own and own.opened_at and is_probe(first):  # It showed nothing about the service.
            own.probe_in(FIRST_WAIT if outcome.parked_for is not None else 0)
            self._changed.add(own)
        return outcome

    def _succeed(self, state: HandlerState, delivery: Delivery, *, releases: bool) -> None:
        if state.opened_at:
            self.news.append((logging.INFO, state, "closes"))
            # If the first probe succeeds, the service was up, so let each show what it is.
            near = (delivery.row.id if delivery.row else None, None if state.probes else Wait.TRIAL)
            self.closed |= {state.identity: near} if releases else {}
        if state.failed_keys or state.opened_at:
            # The error may quote an event, and an erasure looks here only for stored ones.
            state.failed_keys, state.opened_at, state.error = [], None, ""
            state.probe_in(-LONGEST_WAIT)
            self._changed.add(state)

    def _fail(self, outcome: Outcome, own: HandlerState, shared: HandlerState | None) -> Outcome:
        first, failure = outcome.deliveries[0], outcome.failure
        assert failure is not None and first.handler is not None
        is_shared_probe = bool(shared and shared.next_probe_at <= shared.now)
        is_trial = first.row and first.row.waits_for == Wait.TRIAL
        if not is_trial or isinstance(failure.error, Retry):
            self._count(own, outcome, probe=is_probe(first))
            if shared:
                self._count_among_all(shared, outcome, probe=is_shared_probe)
        detail = f"waits for its breaker, after {failure.summary}"
        # With `on_dead`, probes use attempts. Otherwise bad events could keep it open for ever.
        if own.opened_at and not (first.handler.on_dead and is_probe(first)):
            reason = Reason.PROBED if is_probe(first) else Reason.BREAKER
            return parked(outcome.deliveries, detail, reason)._replace(
                failed_after=outcome.failed_after
            )
        if own.opened_at or not (shared and shared.opened_at):
            return outcome
        if first.handler.on_dead and is_shared_probe and shared.probes:
            return outcome
        age = min(max((shared.now - shared.opened_at).total_seconds(), FIRST_WAIT), LONGEST_WAIT)
        wait = max(age * random.uniform(0.8, 1), _asked_wait(outcome))
        return waiting(outcome.deliveries, wait, detail, Wait.BREAKER, crashes=0)

    def _count_among_all(self, state: HandlerState, outcome: Outcome, *, probe: bool) -> None:
        """Until a second destination fails, its row names the first, and it stays closed."""
        name = outcome.deliveries[0].shown_destination
        is_only_one = not state.failed_keys or state.destination == name
        state.destination = name if is_only_one else None
        self._count(state, outcome, probe=probe, may_open=not is_only_one)

    def _count(
        self, state: HandlerState, outcome: Outcome, *, probe: bool, may_open: bool = True
    ) -> None:
        run, failure = outcome.deliveries, outcome.failure
        assert failure is not None and run[0].handler is not None
        if state.opened_at and not probe:
            return
        self._changed.add(state)
        if state.opened_at:
            state.probes, state.error, news = state.probes + 1, failure.summary, "stays open"
        else:
            # A batch's call is one failure. Before its events would die, each of its keys counts.
            keys = list({delivery.queue for delivery in run}.difference(state.failed_keys))
            is_last = run[0].attempt >= run[0].handler.max_attempts
            state.failed_keys = [*state.failed_keys, *keys[: None if is_last else 1]][
                :FAILURES_TO_OPEN
            ]
            if len(state.failed_keys) < FAILURES_TO_OPEN or not may_open:
                state.probe_in(0)  # Housekeeping goes by this.
                return
            state.opened_at, state.probes, state.error = state.now, 0, failure.summary
            state.handler, news = run[0].handler.name[:255], "opens"
            self.closed.pop(state.identity, None)
        wait = min(max(FIRST_WAIT * 2 ** min(state.probes, 10), _asked_wait(outcome)), LONGEST_WAIT)
        state.probe_in(wait)
        news += f", and probes again in {wait:.0f} s: {failure.summary}"
        self.news.append((logging.WARNING, state, news))

    def save(self) -> None:
        for state in self._changed:
            state.save()
