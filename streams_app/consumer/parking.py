"""Stored events that wait for their handler's rate or breaker, however many, without being polled.

A parked row is first in its key queue, and is due at a time that never comes. That time is the
same for one handler and reason, so the index on due times finds the oldest or newest at once.
"""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from enum import IntEnum
from typing import Any

from django.db.models import F, Q, QuerySet
from django.db.models.functions import Abs

from streams_app.consumer import key_queue
from streams_app.consumer.delivery import Delivery
from streams_app.core import clock
from streams_app.core.declarations import Group, Handler
from streams_app.db.clock import DatabaseNow
from streams_app.db.statements import ROWS_PER_STATEMENT
from streams_app.models import FailedEvent

Wait = FailedEvent.Wait
NEVER = clock.to_instant(datetime(9000, 1, 1, tzinfo=UTC))


class Reason(IntEnum):
    RATE = 0
    BREAKER = 1
    PROBED = 2
    """For the breaker too, having been a probe already."""


class Parking:
    """One handler's rows that wait for one reason."""

    def __init__(self, group: Group, handler: Handler, reason: Reason) -> None:
        self.alias = group.options.using
        self.reason = reason
        self.due_at = NEVER + group.handler_identity(handler) % 2**40 * len(Reason) + reason
        self._group = group

    def rows(self) -> QuerySet[FailedEvent]:
        return _rows_of(self._group).filter(due_at=self.due_at)

    def park(self, deliveries: Sequence[Delivery]) -> None:
        """Each has just been left first in its queue. One that was claimed since is left alone."""
        names = [d.row.identity if d.row else d.identity for d in deliveries]
        ids = key_queue.rows_on(self.alias).filter(identity__in=names).values_list("id", flat=True)
        free = key_queue.waiting(self.alias, list(ids)).filter(run="", owner="")
        free.filter(Q(due_at=None) | Q(due_at__lte=DatabaseNow())).update(
            due_at=self.due_at, waits_for=Wait.RATE if self.reason is Reason.RATE else Wait.BREAKER
        )

    def first_ids(self, count: int, *, newest: bool = False) -> list[int]:
        order = ("-due_at", "-id") if newest else ("due_at", "id")
        return list(self.rows().order_by(*order).values_list("id", flat=True)[:count])

    def newest_up_to(self, row_id: int) -> list[int]:
        rows = self.rows().filter(id__lte=row_id).order_by("-due_at", "-id")
        return list(rows.values_list("id", flat=True)[:1])

    def change(self, ids: Sequence[int], **values: Any) -> None:
        key_queue.waiting(self.alias, ids).filter(due_at=self.due_at).update(**values)

    def change_all(self, **values: Any) -> None:
        while ids := self.first_ids(ROWS_PER_STATEMENT, newest=True):
            self.change(ids, **values)

    def release_nearest_first(self, row_id: int | None, waits_for: str | None) -> None:
        """Make all due, beginning with the neighbours of that row, or else with the newest."""
        for start in [row_id] if row_id else self.first_ids(1, newest=True):
            self.change_all(due_at=Abs(F("id") - start), waits_for=waits_for)


def _rows_of(group: Group) -> QuerySet[FailedEvent]:
    return key_queue.rows_on(group.options.using).filter(
        stream=group.stream.name, group=group.stored_name
    )


def release_others(group: Group, in_use: Iterable[Parking]) -> None:
    """Catch what a crash left parked, or a release whose handlers have changed."""
    kept, after = {parking.due_at for parking in in_use}, NEVER - 1
    rows = _rows_of(group).order_by("due_at", "id")
    while found := rows.filter(due_at__gt=after).values_list("due_at", flat=True).first():
        after = clock.to_instant(found)
        parked = rows.filter(due_at=after).values_list("id", flat=True)
        while after not in kept and (ids := list(parked[:ROWS_PER_STATEMENT])):
            stale = key_queue.waiting(group.options.using, ids).filter(due_at=after)
            stale.update(due_at=DatabaseNow(), waits_for=None)
