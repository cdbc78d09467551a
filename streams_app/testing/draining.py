"""Stand in for Redis and the passing of time. Everything else is the worker's own code."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any

from django.db import connections
from django.db.models import BigIntegerField, F, Min
from django.db.models.functions import Cast
from django.test import TestCase

from streams_app.conf import get_settings
from streams_app.consumer import event_loop, key_queue
from streams_app.consumer.claims import Claims
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.gate import Gate
from streams_app.consumer.loop import Loop
from streams_app.consumer.outcome import Kind
from streams_app.consumer.pacing import MOST_PER_ROUND
from streams_app.consumer.report import SIGNALS
from streams_app.consumer.source import Source
from streams_app.consumer.user_code import Call, Caller, OwnWrites
from streams_app.core import clock
from streams_app.core.declarations import MAX_BATCH, Group, registry
from streams_app.core.entries import Entry, position_at, to_entry_id
from streams_app.core.hashing import UNPARTITIONED
from streams_app.db.clock import database_now
from streams_app.event import Event
from streams_app.models import FailedEvent, OutboxEvent
from streams_app.outbox import ready
from streams_app.stream import Stream
from streams_app.testing.assertions import usable_aliases

MOST_ROUNDS = 1000
_sequence = count(1)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    group: str
    event: Event | None
    error: Exception | None


@dataclass
class Drained:
    processed: list[Outcome] = field(default_factory=list)
    duplicate: list[Outcome] = field(default_factory=list)
    skipped: list[Outcome] = field(default_factory=list)
    retrying: list[Outcome] = field(default_factory=list)
    dead: list[Outcome] = field(default_factory=list)


@contextmanager
def _recording() -> Iterator[Drained]:
    def record(into: list[Outcome], group: str, event: Any, error: Any, **kwargs: Any) -> None:
        into.append(Outcome(group=group, event=event, error=error))

    drained = Drained()
    with ExitStack() as stack:
        stack.enter_context(event_loop.shared.used_by_this_thread())
        for name, into in vars(drained).items():
            receiver = partial(record, into)
            SIGNALS[Kind(name)].connect(receiver, weak=False)
            stack.callback(SIGNALS[Kind(name)].disconnect, receiver)
        yield drained


class _TestCaller(Caller):
    """A test's transaction never commits, so `on_commit` hooks are run after each call."""

    def call(self, call: Call, function: Callable[[], None], writes: OwnWrites | None) -> None:
        nested = connections[self.alias].in_atomic_block
        with TestCase.captureOnCommitCallbacks(using=self.alias, execute=nested):
            super().call(call, function, writes)


class _Drain:
    def __init__(self, *, twice: bool, retries: bool) -> None:
        self.copies = 2 if twice else 1
        self.retries = retries
        self.aliases = usable_aliases()

    def _loop(self, group: Group) -> Loop:
        return Loop(group, "test", Gate(threading.Event()), _TestCaller(group.options.using))

    def deliver(self, stream: str, contents: Sequence[list[bytes]]) -> None:
        now = position_at(clock.now())
        entries = [
            Entry(UNPARTITIONED, to_entry_id(now + next(_sequence) % 999_999), c) for c in contents
        ]
        for group in registry.groups():
            for _ in range(self.copies if group.stream.name == stream else 0):
                for start in range(0, len(entries), MAX_BATCH):
                    deliveries = [Delivery(group, e) for e in entries[start : start + MAX_BATCH]]
                    self._loop(group).run_round(Source(deliveries))

    def _send(self) -> bool:
        sent = False
        for alias in self.aliases:
            for stream in ready.backlog(alias):
                rows, _ = ready.next_batch(alias, stream)
                position = position_at(clock.now())
                OutboxEvent.objects.using(alias).filter(id__in=[row.id for row in rows]).update(
                    state=OutboxEvent.State.SENT,
                    partition=UNPARTITIONED,
                    position=position,
                    first_position=position,
                )
                self.deliver(stream, [row.message.to_fields(get_settings().source) for row in rows])
                sent |= bool(rows)
        return sent

    def _waiting(self, alias: str) -> Any:
        return key_queue.rows_on(alias).filter(state=FailedEvent.State.WAITING).exclude(due_at=None)

    def _retry(self) -> bool:
        ran = False
        for group in registry.groups():
            if group.options.using in self.aliases:
                if self.retries:
                    own = self._waiting(group.options.using).filter(
                        stream=group.stream.name, group=group.name
                    )
                    own.update(due_at=0)
                claims = Claims(group, "test", lambda partition, ids: set())
                claims.size.count = MOST_PER_ROUND
                ran |= self._loop(group).run_round(claims) or claims.next_due <= 0
        return ran

    def _scheduled(self, alias: str) -> Any:
        return OutboxEvent.objects.using(alias).filter(state=OutboxEvent.State.SCHEDULED)

    def _until_next_due(self) -> int | None:
        waits = []
        for alias in self.aliases:
            times = [self._scheduled(alias).aggregate(first=Min("position"))["first"]]
            retry = self._waiting(alias).aggregate(first=Min("due_at"))["first"]
            times.append(retry and clock.to_instant(retry))
            waits += [max(due - database_now(alias), 1) for due in times if due is not None]
        return min(waits, default=None)

    def _let_pass(self, microseconds: int) -> None:
        for alias in self.aliases:
            self._scheduled(alias).update(position=F("position") - microseconds)
            self._waiting(alias).update(due_at=Cast(F("due_at"), BigIntegerField()) - microseconds)

    def run(self, skip: int) -> None:
        for _ in range(MOST_ROUNDS):
            if self._send() or self._retry():
                continue
            wait = self._until_next_due()
            if wait is None or not skip:
                return
            self._let_pass(min(wait, skip))
            skip -= min(wait, skip)
        raise AssertionError(
            f"Handlers still publish or retry after {MOST_ROUNDS:,} rounds. Is there a loop?"
        )


def drain(*, skip: float | timedelta = 0, twice: bool = False, retries: bool = True) -> Drained:
    """Handle all that was published, and all that the handlers publish in turn.

    `skip` lets that much time pass for delayed events. `twice` delivers every event two times.
    With `retries`, a failed event is tried again at once, until it succeeds or is a dead letter.
    """
    with _recording() as drained:
        _Drain(twice=twice, retries=retries).run(
            round(clock.to_seconds(skip, "skip") * clock.SECOND)
        )
    return drained


def deliver_entry(
    stream: Stream | str, fields: Mapping[str, object], *, twice: bool = False
) -> Drained:
    """Handle a flat entry as if another producer had added it with XADD, then drain."""
    with _recording() as drained:
        run = _Drain(twice=twice, retries=True)
        content = [str(part).encode() for pair in fields.items() for part in pair]
        run.deliver(stream.name if isinstance(stream, Stream) else stream, [content])
        run.run(0)
    return drained
