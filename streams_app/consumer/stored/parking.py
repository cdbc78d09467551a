"""Stored events that wait for their handler's rate or breaker, however many, without being polled.

A parked row is first in its key queue, and has no due time. `parked_for` is the same for one
handler, destination and reason, so its index finds the oldest or newest at once.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from enum import IntEnum
from typing import Any

from django.db.models import Case, F, Q, QuerySet, Value, When
from django.db.models.functions import Abs

from streams_app.consumer.delivery import Delivery
from streams_app.consumer.stored.queues import identity_of
from streams_app.consumer.stored.transitions import Move, move, rows_on, with_ids
from streams_app.core import chunks
from streams_app.core.declarations import Group
from streams_app.core.hashing import hash64
from streams_app.db.clock import DatabaseNow, database_now
from streams_app.db.statements import ROWS_PER_STATEMENT
from streams_app.models import StoredEvent

Wait = StoredEvent.Wait
_LOTS_PER_GROUP = 2**32
_PARKED_BY_TIME = datetime(9000, 1, 1, tzinfo=UTC)
"""Release 0.2.0 parked a row by making it due after this."""


class Reason(IntEnum):
    RATE = 0
    BREAKER = 1
    PROBED = 2
    """For the breaker too, having been a probe already."""


def _first_lot(group: Group) -> int:
    """A group's lots lie together in the index."""
    return hash64("\0".join(group.stored_as)) // _LOTS_PER_GROUP * _LOTS_PER_GROUP


class Parking:
    """The rows that wait for one reason, of the handler and destination with that identity."""

    def __init__(self, group: Group, identity: int, reason: Reason) -> None:
        self.alias = group.options.using
        self.waits_for = Wait.RATE if reason is Reason.RATE else Wait.BREAKER
        self.lot = _first_lot(group) + (identity + reason) % _LOTS_PER_GROUP

    def _rows(self) -> QuerySet[StoredEvent]:
        return rows_on(self.alias).filter(parked_for=self.lot)

    def first_ids(self, count: int, *, newest: bool = False) -> list[int]:
        order = ("-parked_for", "-id") if newest else ("parked_for", "id")
        return list(self._rows().order_by(*order).values_list("id", flat=True)[:count])

    def newest_up_to(self, row_id: int) -> list[int]:
        rows = self._rows().filter(id__lte=row_id).order_by("-parked_for", "-id")
        return list(rows.values_list("id", flat=True)[:1])

    def wake(self, ids: Sequence[int], waits_for: str | None = None) -> None:
        move(with_ids(self.alias, ids), Move.WAKE, due_at=DatabaseNow(), waits_for=waits_for)

    def _move_all(self, change: Move, **values: Any) -> None:
        while ids := self.first_ids(ROWS_PER_STATEMENT, newest=True):
            move(with_ids(self.alias, ids), change, **values)

    def merge_into(self, other: "Parking") -> None:
        self._move_all(Move.PARK, parked_for=other.lot)

    def wake_nearest_first(self, row_id: int | None, waits_for: str | None) -> None:
        """Make all due, beginning with the neighbours of that row, or else with the newest."""
        if ends := [*self.first_ids(1, newest=True), *self.first_ids(1)]:
            start = row_id or ends[0]
            # A microsecond apart, and all in the past.
            first = database_now(self.alias) - max(abs(end - start) for end in ends)
            self._move_all(Move.WAKE, due_at=Abs(F("id") - start) + first, waits_for=waits_for)


def park(lots: Mapping[Delivery, Parking]) -> None:
    """Each has just been left first in its queue. One that was claimed since is left alone."""
    alias, free = next(iter(lots.values())).alias, Q(due_at=None) | Q(due_at__lte=DatabaseNow())
    for some in chunks.in_chunks(list(lots)):
        by_identity = {identity_of(delivery): lots[delivery] for delivery in some}
        ids: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for name, row_id in (
            rows_on(alias).filter(identity__in=by_identity).values_list("identity", "id")
        ):
            ids[by_identity[name].waits_for][by_identity[name].lot].append(row_id)
        for waits_for, by_lot in ids.items():
            lot = Case(*(When(id__in=own, then=Value(n)) for n, own in by_lot.items()))
            rows = with_ids(alias, [row_id for own in by_lot.values() for row_id in own])
            rows = rows.filter(free, claim_kind="", copy_of="", parked_for=None)
            move(rows, Move.PARK, parked_for=lot, waits_for=waits_for)


def wake_others(group: Group, in_use: Iterable[Parking]) -> None:
    alias, (stream, name), first = group.options.using, group.stored_as, _first_lot(group)
    own = rows_on(alias).filter(stream=stream, group=name)
    kept, now = {parking.lot for parking in in_use}, {"due_at": DatabaseNow(), "waits_for": None}
    parked = rows_on(alias).filter(parked_for__range=(first, first + _LOTS_PER_GROUP - 1))
    rest = lots = parked.order_by("parked_for").values_list("parked_for", flat=True)
    while (lot := rest.first()) is not None:
        rest = lots.filter(parked_for__gt=lot)
        if lot not in kept:
            _change_all(own.filter(parked_for=lot), Move.WAKE, **now)
    _change_all(own.filter(due_at__gte=_PARKED_BY_TIME), Move.RESCHEDULE, **now)


def _change_all(rows: QuerySet[StoredEvent], change: Move, **values: Any) -> None:
    for ids in chunks.in_chunks(list(rows.values_list("id", flat=True))):
        move(with_ids(rows.db, ids), change, **values)
