"""One thread's work for one group: when to look at Redis, when at the key queue, when to wait."""

import math
import threading
import time
from collections.abc import Callable, MutableSequence, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from streams_app.broker import Broker, GroupReader
from streams_app.conf import get_settings
from streams_app.consumer import key_queue
from streams_app.consumer.claims import Claims, SuspectClaims
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.gate import Gate
from streams_app.consumer.intake import Intake
from streams_app.consumer.loop import Loop
from streams_app.consumer.user_code import Caller
from streams_app.core import clock
from streams_app.core.declarations import Group, Handler
from streams_app.core.outages import LONGEST_WAIT
from streams_app.core.polling import Polling
from streams_app.db.clock import database_now
from streams_app.db.errors import is_lock_error
from streams_app.errors import BrokerError, GroupMissing, KeysApart

BURST_PAUSE, PAUSED_WAIT = 0.02, 0.25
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
        self.reader = GroupReader(Broker(), group.stream, group.name, name)
        self.caller = Caller(self.alias, partial(host.deadlines.__setitem__, number))
        self.gate = Gate(group, host.stopping, self._is_paused)
        self.loop = Loop(group, name, self.gate, self.caller)
        self.intake = Intake(group, self.reader, self._store, host.stopping)
        kind = SuspectClaims if host.isolated else Claims
        self.claims = kind(group, name, self.reader)
        if host.burst:  # Snoozes have no limit, so running them again might never end.
            self.claims.snoozed_before = clock.now()
        self._polling = Polling()
        self._group_exists = self._interrupted = self._waits_for_rate = False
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
        except GroupMissing:
            self._group_exists, self._interrupted = False, True
            return True
        except KeysApart:  # From now on the broker takes one key at a time.
            self._interrupted = True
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
        if not self._group_exists:
            self.intake.create_group()
            self._group_exists = True
        if paused := self._is_paused():
            self.intake.release_held()
            self.host.stopping.wait(BURST_PAUSE if self.host.burst else PAUSED_WAIT)
        return not paused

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
        elif now < self._queue_due_at and not self.host.burst:
            return False
        next_probe, next_start = self.gate.wake(self._has_failures)
        if now >= self._sweep_at:
            self._sweep_at = now + get_settings().claim_after
            key_queue.promote_stranded(self.alias, self.group.stream.name, self.group.name)
            self.gate.release_forgotten()
        ran = self.loop.run_round(self.claims)
        due_in = min(self.claims.next_due, next_probe, next_start)
        self._queue_due_at = min(time.monotonic() + due_in, self._poll_at)
        self._waits_for_rate = next_start < math.inf
        if self.claims.suspects_due and now >= self._trust_expiry_at:
            self.host.suspects_due.set()
        return ran or self._is_due() or next_start <= BURST_WAITS_FOR_RATE

    def interrupted(self, error: BaseException) -> None:
        """Called after an outage has ended a step."""
        self._interrupted = True
        if not isinstance(error, BrokerError) and not is_lock_error(error):
            # Claims that expired meanwhile are no crashes, and their workers will give them back.
            self._trust_expiry_at = time.monotonic() + 2 * LONGEST_WAIT
        with suppress(BrokerError):
            self.intake.start_afresh()

    def _recover(self) -> None:
        with self.host.borrow_connections(self.alias):
            database_now(self.alias)  # Take nothing from Redis until the database answers.
            self.claims.release_all()
        self.intake.start_afresh()
        self._interrupted, self._queue_due_at = False, 0.0

    def finish(self) -> None:
        """Only what is held: a worker that took over this name may have entries under it too."""
        self.intake.release_held()
        self.reader.broker.close()
        if self.claims.holds_any():
            with self.host.borrow_connections(self.alias):
                self.claims.release_all()
