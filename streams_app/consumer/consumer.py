"""One group's thread in a worker: when its dispatcher looks and sleeps, and how it recovers."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import NamedTuple

from streams_app.broker import Broker, GroupReader
from streams_app.conf import get_settings
from streams_app.consumer.call import Calls
from streams_app.consumer.completer import Completer
from streams_app.consumer.dispatcher import Dispatcher
from streams_app.consumer.gates.gate import Gate
from streams_app.consumer.outboxes import Outboxes
from streams_app.consumer.pacing import FLUSH_EVERY
from streams_app.consumer.planner import Planner
from streams_app.consumer.runners import Jobs, Runners
from streams_app.consumer.stored import decisions, queues, regrouping
from streams_app.consumer.stored.claims import Claims
from streams_app.consumer.stored.suspects import SuspectClaims
from streams_app.consumer.stream.intake import Intake
from streams_app.consumer.sync_code import Helpers
from streams_app.consumer.user_code import Caller
from streams_app.core.declarations import Group, Handler
from streams_app.core.outages import LONGEST_WAIT
from streams_app.core.polling import POLL_EVERY, Polling
from streams_app.db import catalog, identity, registration, sequences
from streams_app.db.clock import session_now
from streams_app.db.errors import DATABASE_ERRORS, is_lock_error
from streams_app.db.loans import borrow
from streams_app.db.pool import Use
from streams_app.errors import BrokerError, GroupChanged, GroupRefused, KeysApart, SessionAltered

BURST_PAUSE, SHORTEST_PAUSE, LONGEST_PAUSE = 0.02, 0.005, 20.0
GATHER_SHARE, LONGEST_GATHER = 0.02, 0.02
"""Outcomes of slow calls wait this share of a call's time for others, to be recorded together."""
RELEASE_AFTER = 1.0
SWEEP_FOR, SWEEP_PAUSE = 0.05, 1.0
"""A long key queue is searched in slices, or the search would leave no time to work it off."""
BURST_WAITS_FOR_RATE = 1.1
"""A burst keeps to a rate of one a second or more. Under a lower one it leaves the rest."""
RECORD_PATIENCE = 15.0
"""Seconds that a stopping worker waits for its database, rather than have calls repeated."""


class Orders(NamedTuple):
    """What the tables say of a group, which the heartbeat reads for all groups at once."""

    partitions: list[int]
    is_paused: bool
    has_stored: bool
    """Some of its events wait in the database."""
    has_trouble: bool
    """Some handler has failed since its last success, or has parked events."""


@dataclass(frozen=True, kw_only=True)
class Host:
    """What a consumer needs from its process."""

    stopping: threading.Event
    suspects_due: threading.Event
    orders_for: Callable[[Group], Orders]
    helpers: Helpers
    show_deadline: Callable[[Handler, float], object]
    burst: bool
    isolated: bool
    watch_every: float = 5.0


class Consumer:
    def __init__(
        self, group: Group, name: str, host: Host, concurrency: int, threads: Jobs
    ) -> None:
        self.group = group
        self.name = name
        self.host = host
        self.alias = group.options.using
        self.orders = host.orders_for(group)
        self.reader = GroupReader(Broker(), group.stream, group.stored_name, name)
        self.calls = Calls(host.show_deadline)
        self.gate = Gate(group, lambda: self.orders.has_trouble)
        completer, outboxes = (
            Completer(Caller(self.alias, self.calls), name),
            Outboxes(group, self.reader.keys),
        )
        self.runners = Runners(
            concurrency, completer, threads, host.helpers, self.gate.take_start, self._is_shut
        )
        self.dispatcher = own = Dispatcher(Planner(group, outboxes), self.gate, self.runners)
        self.intake = Intake(
            group, self.reader, outboxes, own.pace, own.store, own.is_worth_storing
        )
        self.checkpoints = self.intake.checkpoints
        if host.isolated:
            self.claims: Claims = SuspectClaims(group, name, self.reader, concurrency)
        else:
            self.claims, own.entries = Claims(group, name, self.reader), self.intake
        own.claims = self.claims
        if host.burst:  # Snoozes have no limit, so running them again might never end.
            self.claims.snoozed_before = session_now(self.alias)
        self._polling, self._swept = Polling(), 0
        self._is_interrupted = self._others_may_hold_entries = self._has_moved = True
        self._has_started = False
        self._passed_at = self._poll_at = self._watch_at = self._sweep_at = 0.0
        self._trust_expiry_at, self._next_start = 0.0, math.inf

    # For other threads

    def hear_of_entries(self) -> bool:
        """Return whether that is news to it."""
        is_news, self.intake.may_have_new = not self.intake.may_have_new, True
        if is_news or not self._others_may_hold_entries:
            self._others_may_hold_entries = True
            self.wake()
        return is_news

    def hear_of_orders(self) -> None:
        if (orders := self.host.orders_for(self.group)) != self.orders:
            self.orders, self._poll_at = orders, 0.0
            self.wake()

    def wake(self) -> None:
        self.runners.have_news.set()

    def _is_shut(self) -> bool:
        return self.host.stopping.is_set() or self.orders.is_paused

    # Working

    def step(self) -> bool:
        """Wait until there may be work, and do it. Return whether any was done or is owed."""
        self._wait()
        try:
            with borrow(self.host.helpers.pool, self.alias, Use.DISPATCH):
                return self._pass()
        except (GroupChanged, KeysApart, SessionAltered) as error:  # None is an outage.
            self.interrupted(error)
            return True

    def _pass(self) -> bool:
        dispatcher, self._passed_at = self.dispatcher, time.monotonic()
        if self._is_interrupted:
            self._recover()
        has_completed = dispatcher.complete()
        if self._is_shut():
            self._let_go_of_all()
            return has_completed or dispatcher.is_busy()
        self.reader.serve(self.orders.partitions)
        if not self.host.isolated and not self.checkpoints.is_established():
            self._establish()
        self._flush(at_once=not dispatcher.is_busy())
        if self.host.burst or self.host.isolated:
            self._poll()
        self._wake_parked()
        self._has_moved = dispatcher.dispatch()
        if not self.host.burst and time.monotonic() >= self._poll_at:
            self._poll()
        if self.claims.suspects_due and time.monotonic() >= self._trust_expiry_at:
            self.claims.suspects_due = False
            self.host.suspects_due.set()
        return has_completed or self._has_moved or self._is_work_owed()

    def _is_work_owed(self) -> bool:
        now = time.monotonic()
        is_soon = self._next_start <= BURST_WAITS_FOR_RATE or now < self.claims.checks_pel_until
        is_soon = is_soon or self.intake.aside.is_in_force()
        return is_soon or self._holds_any() or self.claims.is_behind

    def _holds_any(self) -> bool:
        return self.dispatcher.is_busy() or bool(self.intake.in_flight) or bool(self.claims)

    def _flush(self, *, at_once: bool) -> None:
        self.claims.flush(at_once=at_once)
        self.intake.flush(at_once=at_once)
        if self.reader.was_anticipated:
            decisions.settle_moved(self.group)
            self.reader.was_anticipated, self.claims.look_at = False, 0.0

    def _let_go_of_all(self) -> None:
        self.dispatcher.withdraw_all()
        self._flush(at_once=True)
        self.intake.let_go(of_all=True)
        self.checkpoints.save_progress()

    def _wake_parked(self) -> None:
        if time.monotonic() >= self.gate.look_at and self.dispatcher.room():
            next_probe, self._next_start = self.gate.wake()
            if min(next_probe, self._next_start) <= 0:
                self.claims.look_at = 0.0

    def _poll(self) -> None:
        """Look for what other workers and operators have left, which nothing would announce."""
        now, intake = time.monotonic(), self.intake
        self._poll_at, is_eager = (
            now + self._polling.interval(),
            self.host.burst or self.host.isolated,
        )
        if self.orders.has_stored or is_eager or not self._sweep_at:
            self.claims.look_at = self.gate.look_at = 0.0
            if now >= self._sweep_at and not self.host.isolated:
                self._sweep()
        if self.host.isolated:
            return
        if is_eager or now >= self._watch_at:
            intake.may_have_new = intake.claim_is_due = True
        if now >= self._watch_at:
            self._watch_at = now + self.host.watch_every
            self.checkpoints.watch()
        if self._others_may_hold_entries and not is_eager:
            self._others_may_hold_entries = False  # First, or news that comes meanwhile is lost.
            if intake.others_hold_entries():
                self._others_may_hold_entries = intake.claim_is_due = True
        if not self.dispatcher.room() and self.dispatcher.newest_age() > RELEASE_AFTER:
            intake.let_go()
        if not intake.in_flight:
            self.checkpoints.save_progress()

    def _sweep(self) -> None:
        deadline = math.inf if self.host.burst else time.monotonic() + SWEEP_FOR
        stream, group = self.group.stored_as
        self._swept = queues.promote_stranded(self.alias, stream, group, self._swept, deadline)
        if not self._swept:
            self.gate.release_forgotten()
            decisions.settle_moved(self.group)
        pause = SWEEP_PAUSE if self._swept else get_settings().claim_after
        self._sweep_at = time.monotonic() + pause

    # Sleeping

    def _wait(self) -> None:
        """This needs no database."""
        news, scheduler = self.runners.have_news, self.runners.scheduler
        if (wait := self._next_pass() - time.monotonic()) > 0:
            news.wait(min(wait, LONGEST_PAUSE))  # Any longer would pass for a stall.
            if len(scheduler.running) > 1:
                gap = min((self.dispatcher.pace.seconds_each or 0) * GATHER_SHARE, LONGEST_GATHER)
                self.host.stopping.wait(self._passed_at + gap - time.monotonic())
        news.clear()

    def _next_pass(self) -> float:
        dispatcher, now = self.dispatcher, time.monotonic()
        if dispatcher.ended or self._is_interrupted:
            return now
        is_active = self._others_may_hold_entries or self.orders.has_stored or self._holds_any()
        is_polling = is_active or self.checkpoints.has_unsaved()
        times = [self._poll_at if is_polling else max(self._watch_at, self._poll_at)]
        if self._is_shut():
            return now + (BURST_PAUSE if self.host.burst else POLL_EVERY)
        if self.host.burst or self.host.isolated:
            times.append(now + BURST_PAUSE * (not self._has_moved))
        if dispatcher.scheduler.waiting or self.runners.has_ended() or self._has_unflushed():
            times.append(now + FLUSH_EVERY)
        if dispatcher.room():
            times += [self.gate.look_at, self.claims.look_at, dispatcher.entries.look_at]
            times += [now] if dispatcher.entries.is_behind else []
        elif dispatcher.behind_since < math.inf:
            times.append(now + FLUSH_EVERY * (not self._has_moved))
        return max(min(times), self._passed_at + SHORTEST_PAUSE * (not self._has_moved))

    def _has_unflushed(self) -> bool:
        return bool(self.intake.in_flight.finished) or self.claims.has_unflushed

    # Starting, recovering and stopping

    def _establish(self) -> None:
        self.dispatcher.withdraw_all()
        self.intake.distrust()
        self._flush(at_once=True)
        self._register()
        self.intake.establish()
        self._watch_at = time.monotonic() + self.host.watch_every
        self._others_may_hold_entries, self._poll_at = True, 0.0

    def _register(self) -> None:
        """Also after a restore, which may have undone it."""
        group = self.group
        own = list(catalog.group_record(*group.stored_as).exclude(registered_at=None))
        if not self._has_started and (
            refusal := registration.refusal(group, own or list(catalog.group_records()))
        ):
            raise GroupRefused(refusal)
        if not own:
            registration.record_declarations([group])
        regrouping.regroup(group)
        if not self._has_started:
            queues.hurry_for_new_code(self.alias, *group.stored_as)
        self._has_started = True

    def interrupted(self, error: BaseException) -> None:
        """Called after an outage has ended a step. Running calls go on."""
        self.dispatcher.withdraw_all()
        if isinstance(error, GroupRefused) or is_lock_error(error):  # Nothing is in doubt.
            return
        self._is_interrupted = True
        if not isinstance(error, BrokerError):
            # Claims that expired meanwhile are no crashes, and their workers will give them back.
            self._trust_expiry_at = time.monotonic() + 2 * LONGEST_WAIT
        if not isinstance(error, BrokerError) or isinstance(error, GroupChanged):
            self.claims.distrust()
        was_serving = self.checkpoints.is_established()
        self.intake.distrust()
        with suppress(BrokerError):
            if was_serving:
                self.intake.release_forgotten()

    def _recover(self) -> None:
        sequences.advance(self.alias)
        self.dispatcher.server = identity.server_of(self.alias)
        self._is_interrupted = False

    def finish(self) -> None:
        """Let running calls end, and record them. Whatever is left after an outage comes again."""
        patience = RECORD_PATIENCE
        with closing(self.reader.broker):
            while self._holds_any() or self.checkpoints.has_unsaved():
                try:
                    self.step()
                except (BrokerError, *DATABASE_ERRORS) as error:
                    self.interrupted(error)
                    with self.runners.scheduling() as scheduler:
                        tickets = list(scheduler.running)
                    if all(ticket.ended_at for ticket in tickets):
                        patience -= 0.5
                        if patience < 0 or not any(t.would_be_repeated for t in tickets):
                            raise
                    time.sleep(0.5)
