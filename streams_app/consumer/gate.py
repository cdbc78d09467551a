"""May a handler start now? It may have to wait for a burst to end, its breaker, or its rate."""

import math
import threading
from collections.abc import Callable, Sequence

from streams_app.consumer import debounce
from streams_app.consumer.breaker import Breaker
from streams_app.consumer.delivery import Delivery, Run
from streams_app.consumer.outcome import Kind, Outcome, waiting
from streams_app.consumer.plan import Plan, defer_behind, defer_handler
from streams_app.consumer.rate import Rate
from streams_app.consumer.stored import parking
from streams_app.consumer.stored.parking import Parking
from streams_app.core.callbacks import noop
from streams_app.core.declarations import Group, Handler
from streams_app.errors import Reject, Superseded
from streams_app.models import StoredEvent

Wait = StoredEvent.Wait


class Gate:
    def __init__(
        self, group: Group, stopping: threading.Event, is_paused: Callable[[], object] = noop
    ) -> None:
        self.group = group
        self.stopping = stopping
        self.is_paused = is_paused
        self.breakers: dict[Handler | None, Breaker] = {
            handler: Breaker(group, handler) for handler in group.handlers if group.options.breaker
        }
        self.rates: dict[Handler | None, Rate] = {
            handler: Rate(group, handler) for handler in group.handlers if handler.rate
        }
        self._probe: Delivery | None = None

    def is_shut(self) -> bool:
        return self.stopping.is_set() or bool(self.is_paused())

    def is_idle_for(self, run: Run) -> bool:
        """Whether admitting the run, and its success, would leave the database alone."""
        handler = run[0].handler
        if handler is None or handler.debounce or handler.rate:
            return False
        return not ((breaker := self.breakers.get(handler)) and breaker.has_failures)

    def admit(self, runs: Sequence[Run]) -> Plan | None:
        """Let the first run start, and use up its turn. Or return what to do in place of all."""
        run, first = runs[0], runs[0][0]
        handler = first.handler
        if handler is None or first.attempt > handler.max_attempts:
            return None
        if handler.debounce and (plan := self._debounce(runs)):
            return plan
        breaker, rate = self.breakers.get(handler), self.rates.get(handler)
        if breaker and breaker.is_open and first is not self._probe:
            if breaker.take_probe(first):
                self._probe = first
                return Plan([], [part for part in [[first], run[1:], *_rest(runs)] if part])
            if breaker.is_open:
                return _park(runs, breaker.parking, "waits for its handler's breaker")
        if rate and not rate.take_start(stored=first.row is not None or first is self._probe):
            rate.has_parked = True
            if breaker and first is self._probe:
                self._probe = None
                breaker.give_probe_back(rate.interval / 2)
            return _park(runs, rate.parking, "waits for its handler's rate")
        return None

    def _debounce(self, runs: Sequence[Run]) -> Plan | None:
        run = runs[0]
        if len(run) > 1:
            try:
                outcomes, left = debounce.collapse(run)
            except Superseded:
                return _hold(Outcome(Kind.DEFERRED, run), runs)
            return Plan(outcomes, [*left, *_rest(runs)])
        if (wait := debounce.wait_for_quiet(run[0])) is None:
            return None
        return _hold(waiting(run, wait, "", Wait.DEBOUNCE), runs)

    def review(self, outcome: Outcome) -> Outcome:
        """Tell the breaker how a run ended. A failure while it is open is not the event's."""
        first, failure = outcome.deliveries[0], outcome.failure
        breaker, probe = self.breakers.get(first.handler), first is self._probe
        if breaker is None:
            return outcome
        if probe:
            self._probe = None
        if outcome.kind is Kind.PROCESSED:
            if breaker.has_failures:
                breaker.note_success(first)
        elif failure and outcome.handler_failed and not isinstance(failure.error, Reject):
            breaker.note_failure(outcome.deliveries, failure, probe=probe)
            if breaker.is_open:
                lot = breaker.probed if probe else breaker.parking
                detail = f"waits for its handler's breaker, after {failure.summary}"
                return Outcome(Kind.DEFERRED, outcome.deliveries, detail, then=lot.park)
        elif probe:
            breaker.give_probe_back()
        return outcome

    def wake(self, troubled: Callable[[Handler], bool]) -> tuple[float, float]:
        """Make parked events due as their turn comes.

        Return the seconds until the next probe, and until the next start under a rate. `troubled`
        says whether other workers have seen a handler fail.
        """
        watched = [b for b in self.breakers.values() if b.has_failures or troubled(b.handler)]
        probe = min([breaker.refresh() for breaker in watched], default=math.inf)
        return probe, min([rate.wake() for rate in self.rates.values()], default=math.inf)

    def release_forgotten(self) -> None:
        in_use = [rate.parking for rate in self.rates.values()]
        for breaker in self.breakers.values():
            in_use += [breaker.parking, breaker.probed] if breaker.is_open else []
        parking.wake_others(self.group, in_use)


def _rest(runs: Sequence[Run]) -> list[Run]:
    return list(runs)[1:]


def _hold(outcome: Outcome, runs: Sequence[Run]) -> Plan:
    behind, rest = defer_behind(outcome.deliveries, _rest(runs))
    return Plan([outcome, *behind], rest)


def _park(runs: Sequence[Run], lot: Parking, detail: str) -> Plan:
    deferred, rest = defer_handler(runs[0][0].handler, runs)
    return Plan([Outcome(Kind.DEFERRED, deferred, detail, then=lot.park)], rest)
