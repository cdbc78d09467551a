"""Claim the events that may have ended a process, for a process that runs nothing else.

Most crashes are no event's fault, so at first they run together. Each further crash leaves them
in an eighth of the crowd, until the one that causes it runs alone.
"""

from typing import Any

from django.db.models import Case, F, When

from streams_app.consumer.delivery import Delivery
from streams_app.consumer.failure import Failure
from streams_app.consumer.source import Demand
from streams_app.consumer.stored import columns
from streams_app.consumer.stored.claims import Claim, Claims
from streams_app.consumer.stored.key_use import Pel
from streams_app.consumer.stored.transitions import Move, move, move_one, unchanged, with_ids
from streams_app.core.declarations import Group
from streams_app.errors import Superseded, WorkerCrashed
from streams_app.models import StoredEvent

CRASHES_BEFORE_FAILURE = 3
"""Fewer may be bad luck: a deploy or the kernel can kill any process."""
_SHRINK_BY = 8
_SPARE_CANDIDATES = 20


class SuspectClaims(Claims):
    def __init__(self, group: Group, worker: str, pel: Pel, concurrency: int) -> None:
        super().__init__(group, worker, pel)
        self.concurrency = concurrency
        self._crowd = 0
        """How many may run beside those that are held, themselves included."""
        self._died_while_dead_lettering = False

    def take(self, demand: Demand) -> list[Delivery]:
        self.flush(at_once=True)
        room = self._crowd - len(self._held) if self._held else self.concurrency
        if (room := min(room, demand.events)) <= 0:
            self.look_at = float("inf")
            return []
        return self._take(self._select_due(room + _SPARE_CANDIDATES, suspect=True), Demand(room))

    def _crowd_for(self, row: StoredEvent) -> int:
        handler, has_expired = self.group.handler_for(row.type), bool(row.claim_kind)
        is_plain = row.claim_kind in (Claim.NONE, Claim.SHARED)
        if not (handler and is_plain) or row.attempts - has_expired >= handler.max_attempts:
            return 1
        crashes = min(max(row.crashes + has_expired, 1), 10)
        return max(self.concurrency // _SHRINK_BY ** (crashes - 1), 1)

    def _claim(self, ids: list[int]) -> list[StoredEvent]:
        """An expired claim counts as a crash. It uses an attempt only if the event ran alone."""
        by_id = with_ids(self.alias, ids).in_bulk()
        if not self._held:
            self._crowd = self._crowd_for(by_id[ids[0]])
        if self._crowd == 1:
            return [self._claim_alone(by_id[ids[0]])]
        rows = [by_id[row_id] for row_id in ids if self._crowd_for(by_id[row_id]) >= self._crowd]
        if not (rows := rows[: self._crowd - len(self._held)]):
            raise Superseded  # They are for a smaller crowd.
        is_new = Case(When(claim_kind=Claim.NONE, then=1), default=0)
        values: dict[str, Any] = {
            "attempts": F("attempts") + is_new,
            "crashes": F("crashes") + 1 - is_new,
        }
        values |= {"waits_for": F("waits_for"), **self._claiming(Claim.SHARED)}
        if move(unchanged(rows), Move.CLAIM, **values) < len(rows):
            raise Superseded
        self._died_while_dead_lettering = False
        return list(with_ids(self.alias, [row.id for row in rows]).order_by("id"))

    def _claim_alone(self, row: StoredEvent) -> StoredEvent:
        delivery, expired = Delivery.from_row(self.group, row, is_trusted=False), row.claim_kind
        crashes = row.crashes + bool(expired)
        values: dict[str, Any] = {"crashes": crashes, "waits_for": row.waits_for}
        if expired == Claim.ALONE and crashes >= CRASHES_BEFORE_FAILURE:
            worker, delivery.attempt = row.claimed_by or row.copy_of, max(row.attempts, crashes)
            error = WorkerCrashed(f"Worker {worker} died while running only this event.")
            values |= columns.of_failure(delivery, Failure.of(error, delivery), worker)
        elif expired in (Claim.SHARED, Claim.ALONE):
            delivery.attempt -= 1
        handler = self.group.handler_for(row.type)
        is_last = delivery.attempt >= (handler.max_attempts if handler else CRASHES_BEFORE_FAILURE)
        values |= self._claiming(Claim.DEAD_LETTERING if is_last else Claim.ALONE)
        move_one(row, Move.CLAIM, **values | {"attempts": delivery.attempt + (not is_last)})
        row.refresh_from_db(using=self.alias)
        self._died_while_dead_lettering = expired == Claim.DEAD_LETTERING
        return row

    def _deliveries(self, rows: list[StoredEvent]) -> list[Delivery]:
        died = self._died_while_dead_lettering
        deliveries = [Delivery.from_row(self.group, row, is_trusted=not died) for row in rows]
        for row, delivery in zip(rows, deliveries, strict=True):
            delivery.attempt += row.claim_kind == Claim.DEAD_LETTERING
            delivery.on_dead_crashed = died
        return deliveries
