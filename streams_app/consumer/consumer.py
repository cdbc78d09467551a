"""One thread's work for one group: when to look at Redis, when at the key queue, when to wait."""

import math
import threading
import time
from collections.abc import Callable, MutableSequence, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from streams_app.broker import Broker, GroupReader
from streams_app.conf import get_settings
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.gate import Gate
from streams_app.consumer.intake import Intake
from streams_app.consumer.loop import Loop
from streams_app.consumer.outboxes import Outboxes
from streams_app.consumer.stored import decisions, queues, regrouping
from streams_app.consumer.stored.claims import Claims, SuspectClaims
from streams_app.consumer.user_code import Caller
from streams_app.core.declarations import Group, Handler
from streams_app.core.outages import LONGEST_WAIT
from streams_app.core.polling import Polling
from streams_app.db import catalog, registration, sequences
from streams_app.db.clock import database_now, session_now
from streams_app.db.errors import is_lock_error
from streams_app.errors import BrokerError, GroupChanged, GroupRefused, KeysApart, SessionAltered

BURST_PAUSE, PAUSED_WAIT = 0.02, 0.25
WATCH_EVERY = 5.0
SWEEP_FOR, SWEEP_PAUSE = 0.05, 1.0
"""A long key queue is searched in slices, or the search would leave no time to work it off."""
BURST_WAITS_FOR_RATE = 1.1
"""A burst keeps to a rate of one a second or more. Under a lower one it leaves the rest."""


class Instructions(Protocol):
    def partitions(self, group: Group) -> list[int]: ...
    def is_paused(self, group: Group) -> bool: ...
    def has_failures(self, group: Group, handler: Handler) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class Host:
    """What a consumer needs from its process."""

    stopping: threading.Event
    suspects_due: threading.Event
    instructions: Instructions
    borrow_connections: Callable[[str], AbstractContextManager[object]]
    deadlines: MutableSequence[float]
    """Where each consumer, by its number, shows the supervisor its call's deadline, or 0."""
    burst: bool
    isolated: bool


class Consumer:
    def __init__(self, group: Group, name: str, host: Host, number: int) -> None:
        self.group = group
        self.name = name
        self.host = host
        self.alias = group.options.using
        self.reader = GroupReader(Broker(), group.stream, group.stored_name, name)
        self.caller = Caller(self.alias, partial(host.deadlines.__setitem__, number))
        self.caller.puts_settings_back = host.isolated
        self.gate = Gate(group, host.stopping, self._is_paused)
        outboxes = Outboxes(group, self.reader.keys)
        self.loop = Loop(group, name, self.gate, self.caller, outboxes)
        self.intake = Intake(group, self.reader, outboxes, self._store, host.stopping)
        self.checkpoints = self.intake.checkpoints
        kind = SuspectClaims if host.isolated else Claims
        self.claims = kind(group, name, self.reader)
        if host.burst:  # Snoozes have no limit, so running them again might never end.
            self.claims.snoozed_before = session_now(self.alias)
        self._polling = Polling()
        self._interrupted = self._waits_for_rate = self._has_started = False
        self._watch_at, self._swept = 0.0, 0
        self._poll_at = self._queue_due_at = self._sweep_at = self._trust_expiry_at = 0.0

    def step(self) -> bool:
        """Do a round of work, or wait for some. Return whether any was done or is still owed."""
        try:
            if not self._get_ready():
                return False
            self._wait()
            with self.host.borrow_connections(self.alias):
                worked = self._run_key_queue()
                worked |= self.loop.run_round(self.intake)
                if self.reader.was_anticipated:
                    self.reader.was_anticipated, self._queue_due_at = False, 0.0
                    decisions.settle_moved(self.group)
        except (GroupChanged, KeysApart, SessionAltered) as error:  # None is an outage.
            self.interrupted(error)
            return True
        return worked or bool(self.intake.in_flight) or self.intake.has_stored

    def run_suspect(self) -> bool:
        """Instead of `step`, in a process that runs nothing else. Return whether one was due."""
        with self.host.borrow_connections(self.alias):
            self.reader.serve(self.host.instructions.partitions(self.group))
            self.claims.release_all()
            self.gate.wake(self._has_failures)
            return not self._is_paused() and (self.loop.run_round(self.claims) or self._is_due())

    def _is_paused(self) -> bool:
        return self.host.instructions.is_paused(self.group)

    def _has_failures(self, handler: Handler) -> bool:
        return self.host.instructions.has_failures(self.group, handler)

    def _is_due(self) -> bool:
        return self.claims.next_due <= 0

    def _store(self, deliveries: Sequence[Delivery]) -> int:
        return self.loop.store(deliveries, self.intake)

    def _get_ready(self) -> bool:
        self.reader.serve(self.host.instructions.partitions(self.group))
        if self._interrupted:
            self._recover()
        if not self.checkpoints.is_established():
            self._establish()
        if paused := self._is_paused():
            self.intake.release_held()
            self.host.stopping.wait(BURST_PAUSE if self.host.burst else PAUSED_WAIT)
        return not paused

    def _establish(self) -> None:
        self.intake.release_held()
        with self.host.borrow_connections(self.alias):
            sequences.advance(self.alias)
            self._register()
            self.checkpoints.establish()
        self._watch_at = time.monotonic() + WATCH_EVERY

    def _register(self) -> None:
        """Also after a restore, which may have undone it."""
        group, records = self.group, list(catalog.group_records())
        if not self._has_started and (refusal := registration.refusal(group, records)):
            raise GroupRefused(refusal)
        if not any(r.registered_at and (r.stream, r.name) == group.stored_as for r in records):
            registration.record_declarations([group])
        regrouping.regroup(group)
        if not self._has_started:
            queues.hurry_for_new_code(self.alias, *group.stored_as)
        self._has_started = True

    def _wait(self) -> None:
        if self.intake.has_stored:
            self.intake.has_stored, self._queue_due_at = False, 0.0
        longest = max(self._queue_due_at - time.monotonic(), 0)
        if self.host.burst:
            self.intake.wait_in_burst(min(longest, BURST_PAUSE))
        else:
            self.intake.wait(longest, exactly=self._waits_for_rate)

    def _run_key_queue(self) -> bool:
        now = time.monotonic()
        if now >= self._poll_at:
            self._poll_at, self.intake.claim_is_due = now + self._polling.interval(), True
            self._keep_checkpoints(now)
        elif now < self._queue_due_at and not self.host.burst:
            return False
        next_probe, next_start = self.gate.wake(self._has_failures)
        if now >= self._sweep_at:
            self._sweep()
        ran = self.loop.run_round(self.claims)
        due_in = min(self.claims.next_due, next_probe, next_start)
        self._queue_due_at = min(time.monotonic() + due_in, self._poll_at)
        self._waits_for_rate = next_start < math.inf
        if self.claims.suspects_due and now >= self._trust_expiry_at:
            self.host.suspects_due.set()
        is_soon = next_start <= BURST_WAITS_FOR_RATE or now < self.claims.checks_pel_until
        return ran or self._is_due() or is_soon

    def _sweep(self) -> None:
        deadline = math.inf if self.host.burst else time.monotonic() + SWEEP_FOR
        stream, group = self.group.stored_as
        self._swept = queues.promote_stranded(self.alias, stream, group, self._swept, deadline)
        if not self._swept:
            self.gate.release_forgotten()
            decisions.settle_moved(self.group)
        pause = SWEEP_PAUSE if self._swept else get_settings().claim_after
        self._sweep_at = time.monotonic() + pause

    def _keep_checkpoints(self, now: float) -> None:
        if not self.intake.in_flight:
            self.checkpoints.save_progress()
            if now >= self._watch_at:
                self._watch_at = now + WATCH_EVERY
                self.checkpoints.watch()

    def interrupted(self, error: BaseException) -> None:
        """Called after an outage has ended a step."""
        if isinstance(error, GroupRefused):  # It holds nothing, and must not touch the group.
            return
        self._interrupted = True
        if is_lock_error(error) and self.intake.in_flight.has_finished():
            return  # The database is there, so `_recover` can acknowledge those first.
        if not isinstance(error, BrokerError) and not is_lock_error(error):
            # Claims that expired meanwhile are no crashes, and their workers will give them back.
            self._trust_expiry_at = time.monotonic() + 2 * LONGEST_WAIT
        with suppress(BrokerError):
            self.intake.start_afresh()

    def _recover(self) -> None:
        with self.host.borrow_connections(self.alias):
            database_now(self.alias)  # Take nothing from Redis until the database answers.
            self.claims.release_all()
            with suppress(GroupChanged):
                self.intake.in_flight.commit()
        self.intake.start_afresh()
        self._interrupted, self._queue_due_at = False, 0.0

    def finish(self) -> None:
        """Only what is held: a worker that took over this name may have entries under it too."""
        with closing(self.reader.broker):
            self.intake.release_held()
        if self.claims.holds_any() or self.checkpoints.has_unsaved():
            with self.host.borrow_connections(self.alias):
                self.claims.release_all()
                self.checkpoints.save_progress()
