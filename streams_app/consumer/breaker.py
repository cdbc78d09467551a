"""Stop calling a handler that fails on every key, and probe until it works again.

Ten failures in a row may be an outage, or only a run of bad events. So probes begin with the
newest event, which lies behind such a run, and then sample the rest. A success lets its
neighbours run first.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from streams_app.consumer.delivery import Delivery
from streams_app.consumer.failure import Failure
from streams_app.consumer.stored.parking import Parking, Reason
from streams_app.core.declarations import Group, Handler
from streams_app.db import catalog
from streams_app.db.aliases import home_alias
from streams_app.db.clock import DatabaseNow
from streams_app.db.transactions import guarded_transaction
from streams_app.errors import Retry
from streams_app.models import HandlerState, StoredEvent

logger = logging.getLogger("streams_app")

Wait = StoredEvent.Wait
FAILURES_TO_OPEN = 10
FIRST_WAIT, LONGEST_WAIT = 1.0, 30.0
_GOLDEN_RATIO = (1 + 5**0.5) / 2
"""The fractions of its multiples spread evenly, however many are taken."""


class Breaker:
    """One consumer's view. Only a failure, or news of one, makes it ask the database."""

    def __init__(self, group: Group, handler: Handler) -> None:
        self.group = group
        self.handler = handler
        self.parking = Parking(group, handler, Reason.BREAKER)
        self.probed = Parking(group, handler, Reason.PROBED)
        self.is_open = False
        self.has_failures = False
        self._state = catalog.handler_state(group, handler)
        self._name = f"The breaker of {handler.name} in {group}"

    def _see(self, state: HandlerState) -> None:
        self.is_open = state.opened_at is not None
        self.has_failures = self.is_open or bool(state.failed_keys)

    @contextmanager
    def _changing(self) -> Iterator[HandlerState]:
        with guarded_transaction(home_alias()):
            yield (state := catalog.read_handler_state(self.group, self.handler, lock=True))
            state.save()
        self._see(state)

    def refresh(self) -> float:
        """Make a parked event due if it is time to probe. Return the seconds until it is."""
        was_open, state = self.is_open, catalog.read_handler_state(self.group, self.handler)
        self._see(state)
        if not self.is_open:
            if was_open:  # We may have parked some after whoever closed it released them.
                self._release(None, None)
            return math.inf
        if (wait := (state.next_probe_at - state.now).total_seconds()) > 0:
            return wait
        self.parking.wake(self._next_probe(state.probes), Wait.PROBE)
        return FIRST_WAIT

    def _next_probe(self, probes: int) -> list[int]:
        """Step further and further back, and then all over. Newcomers get three in four."""
        if not (oldest := self.parking.first_ids(1)):
            self.probed.merge_into(self.parking)
            oldest = self.parking.first_ids(1)
        newest = self.parking.first_ids(1, newest=True)
        is_newcomer = newest > self.probed.first_ids(1, newest=True)
        if not oldest or not newest or (is_newcomer and probes % 4 != 3):
            return newest
        span, step = newest[0] - oldest[0], 4 ** min(probes, 32) - 1
        back = step if step <= span else round(span * (probes * _GOLDEN_RATIO % 1))
        return self.parking.newest_up_to(newest[0] - back)

    def take_probe(self, delivery: Delivery) -> bool:
        """Only one worker gets each probe. If it dies, another may try after the longest wait."""
        if delivery.row is not None and delivery.row.waits_for != Wait.PROBE:
            return False
        with self._changing() as state:
            if taken := state.opened_at is not None and state.next_probe_at <= state.now:
                state.probe_in(LONGEST_WAIT)
        return taken

    def give_probe_back(self, wait: float = 0) -> None:
        """It showed nothing about the service."""
        self._state.exclude(opened_at=None).update(next_probe_at=DatabaseNow(wait))

    def note_failure(self, run: Sequence[Delivery], failure: Failure, *, probe: bool) -> None:
        row, asks_to_wait = run[0].row, isinstance(failure.error, Retry)
        if row and row.waits_for == Wait.TRIAL and not asks_to_wait:
            return
        with self._changing() as state:
            was_open = state.opened_at is not None
            if not was_open:
                state.failed_keys += self._newly_failed(run, state.failed_keys)
            if opens := not was_open and len(state.failed_keys) >= FAILURES_TO_OPEN:
                state.opened_at, state.probes, state.error = state.now, 0, failure.summary
                state.handler = self.handler.name[:255]
            if opens or (was_open and probe):
                state.probes += was_open
                asked = getattr(failure.error, "after", None) if asks_to_wait else None
                wait = min(max(FIRST_WAIT * 2 ** min(state.probes, 10), asked or 0), LONGEST_WAIT)
                state.probe_in(wait)
                event = "opens" if opens else "stays open"
        if opens or (was_open and probe):
            text = "%s %s, and probes again in %.0f s: %s"
            logger.warning(text, self._name, event, wait, failure.summary)

    def _newly_failed(self, run: Sequence[Delivery], counted: list[int]) -> list[int]:
        """A batch's call is one failure. Before its events would die, each of its keys counts."""
        keys = list({delivery.queue for delivery in run}.difference(counted))
        return keys[: FAILURES_TO_OPEN if run[0].attempt >= self.handler.max_attempts else 1]

    def note_success(self, delivery: Delivery) -> None:
        with self._changing() as state:
            was_open = state.opened_at is not None
            state.failed_keys, state.opened_at = [], None
        if was_open or self.parking.first_ids(1):
            # If the first probe succeeds, the service was up, so let each show what it is.
            trial = Wait.TRIAL if was_open and not state.probes else None
            self._release(delivery.row.id if delivery.row else None, trial)
        if was_open:
            logger.info("%s closes", self._name)

    def _release(self, near: int | None, waits_for: str | None) -> None:
        for parking in (self.parking, self.probed):
            parking.wake_nearest_first(near, waits_for)
