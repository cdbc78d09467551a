"""Stand in for Redis and the passing of time. Everything else is the worker's own code."""

from collections.abc import Iterator, Mapping, Sequence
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

from streams_app import clock
from streams_app.conf import get_settings
from streams_app.consuming import lines, outcomes
from streams_app.consuming.activity import Activity
from streams_app.consuming.applier import Applier
from streams_app.consuming.delivery import Delivery
from streams_app.consuming.dispatcher import Dispatcher
from streams_app.consuming.restore import NothingToAcknowledge
from streams_app.consuming.waiting import WaitingRunner
from streams_app.declarations import Group, registry
from streams_app.entries import Entry, position_at, to_entry_id
from streams_app.event import Event
from streams_app.hashing import UNPARTITIONED
from streams_app.models import FailedEvent, OutboxEvent
from streams_app.publishing import ready
from streams_app.storage import sql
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
        for name, into in vars(drained).items():
            receiver = partial(record, into)
            outcomes.SIGNALS[name].connect(receiver, weak=False)
            stack.callback(outcomes.SIGNALS[name].disconnect, receiver)
        yield drained


class _TestApplier(Applier):
    """A test's transaction never commits, so `on_commit` hooks are run after each event."""

    @contextmanager
    def _committing(self) -> Iterator[None]:
        alias = self.group.options.using
        nested = connections[alias].in_atomic_block
        with TestCase.captureOnCommitCallbacks(using=alias, execute=nested):
            yield

    def apply(self, delivery: Delivery) -> bool:
        with self._committing():
            return super().apply(delivery)

    def apply_batch(self, batch: Sequence[Delivery]) -> bool:
        with self._committing():
            return super().apply_batch(batch)


class _Drain:
    def __init__(self, *, twice: bool, retries: bool) -> None:
        self.copies = 2 if twice else 1
        self.retries = retries
        self.aliases = usable_aliases()

    def _applier(self, group: Group) -> Applier:
        return _TestApplier(group, Activity(), "test")

    def deliver(self, stream: str, contents: Sequence[list[bytes]]) -> None:
        now = position_at(clock.now())
        entries = [
            Entry(UNPARTITIONED, to_entry_id(now + next(_sequence) % 999_999), c) for c in contents
        ]
        for group in registry.groups():
            for _ in range(self.copies if group.stream.name == stream else 0):
                deliveries = [Delivery(group, entry) for entry in entries]
                Dispatcher(self._applier(group)).dispatch(deliveries, NothingToAcknowledge())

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
        return lines.rows_on(alias).filter(state=FailedEvent.State.WAITING).exclude(due_at=None)

    def _retry(self) -> bool:
        ran = 0
        for group in registry.groups():
            if group.options.using in self.aliases:
                if self.retries:
                    own = self._waiting(group.options.using).filter(
                        stream=group.stream.name, group=group.name
                    )
                    own.update(due_at=0)
                ran += WaitingRunner(self._applier(group)).run_due(budget=0.05)[0]
        return bool(ran)

    def _scheduled(self, alias: str) -> Any:
        return OutboxEvent.objects.using(alias).filter(state=OutboxEvent.State.SCHEDULED)

    def _until_next_due(self) -> int | None:
        waits = []
        for alias in self.aliases:
            times = [self._scheduled(alias).aggregate(first=Min("position"))["first"]]
            retry = self._waiting(alias).aggregate(first=Min("due_at"))["first"]
            times.append(retry and clock.to_instant(retry))
            waits += [max(due - sql.database_now(alias), 1) for due in times if due is not None]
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
