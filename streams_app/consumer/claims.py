"""The stored events that one consumer holds.

A claim is committed before the handler starts, and renewed by a heartbeat. One that expires
therefore proves that its process died.
"""

import math
import time
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Protocol

from django.db import connections
from django.db.models import F, QuerySet

from streams_app.conf import get_settings
from streams_app.consumer import key_queue
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.failure import Failure
from streams_app.consumer.held import Held
from streams_app.consumer.outcome import Kind, Outcome
from streams_app.consumer.pacing import MOST_PER_ROUND, RoundSize
from streams_app.consumer.source import Source
from streams_app.core import chunks
from streams_app.core.clock import SECOND
from streams_app.core.codec import scoped_key
from streams_app.core.declarations import Group
from streams_app.db import inbox
from streams_app.db.clock import DatabaseNow
from streams_app.db.errors import DATABASE_ERRORS, is_lock_error
from streams_app.db.inbox import Queued
from streams_app.db.transactions import guarded_transaction
from streams_app.errors import Superseded, WorkerCrashed
from streams_app.models import FailedEvent
from streams_app.models.fields import TENANT

State, Claim = FailedEvent.State, FailedEvent.Run
BYTES_PER_CLAIM = 8 * chunks.MIB
CRASHES_BEFORE_FAILURE = 3
"""Fewer may be bad luck: a deploy or the kernel can kill any process."""
CHECK_PEL_EVERY = 0.5
_SPARE_CANDIDATES = 20
_RIVAL_WAIT = 0.05


class Pel(Protocol):
    """What a claim needs to know of the group's pending entries."""

    def still_pending(self, partition: int, ids: Sequence[str]) -> set[str]: ...
    def has_pending_key(self, key: bytes) -> bool: ...


def _locked(rows: QuerySet[FailedEvent]) -> QuerySet[FailedEvent]:
    can_skip = connections[rows.db].features.has_select_for_update_skip_locked
    return rows.select_for_update(skip_locked=can_skip)


class Claims(Held, Source):
    def __init__(self, group: Group, worker: str, pel: Pel) -> None:
        super().__init__()
        self.group = group
        self.worker = worker
        self.alias = group.options.using
        self.pel = pel
        self.size = RoundSize(group)
        self.next_due = 0.0
        """Seconds from the last look until the next row is due."""
        self.suspects_due = False
        self.checks_pel_until = 0.0
        """A row waits only for an entry to leave the PEL, so a burst is not over."""
        self.snoozed_before: int | None = None
        """If set, rows that were snoozed since are left alone."""
        self._rows = key_queue.rows_on(self.alias)
        self._touched: set[int | None] = set()
        self._unreleased: list[Delivery] = []

    def read(self) -> None:
        """Claim due rows and those behind them. Suspects are left for a process of their own."""
        self.begin_round()
        limit = self.size.count + _SPARE_CANDIDATES
        candidates = self._select_due(limit)
        self.suspects_due = any(row.suspect and row.wait <= 0 for row in candidates)
        if self.suspects_due:
            candidates = self._select_due(limit, suspect=False)
        self._take(candidates, self.size.count)

    def in_order(self) -> list[Delivery]:
        return self.deliveries()

    def done(self, outcome: Outcome) -> None:
        self.size.completed += len(outcome.deliveries)
        if outcome.kind in (Kind.PROCESSED, Kind.DUPLICATE, Kind.SKIPPED):
            self.finish(outcome.deliveries)
        else:
            rows = [delivery.row for delivery in self.drop(outcome.deliveries) if delivery.row]
            with self._lock:
                self._touched.update(row.home_line for row in rows)

    def end_round(self) -> None:
        self.size.adjust(self.leave_round())
        self.release_all()

    def _select_due(self, limit: int, suspect: bool | None = None) -> list[inbox.Due]:
        stream, group = self.group.stored_as
        return inbox.select_due(self.alias, stream, group, limit, suspect, self.snoozed_before)

    def _take(self, candidates: list[inbox.Due], count: int) -> None:
        due = [row.id for row in candidates if row.wait <= 0]
        self.next_due = candidates[0].wait / SECOND if candidates else math.inf
        if not due:
            return
        try:
            with guarded_transaction(self.alias):
                rows = key_queue.waiting(self.alias, due).filter(due_at__lte=DatabaseNow())
                locked = dict(_locked(rows).order_by("due_at", "id").values_list("id", "line"))
                ids = self._choose(locked, count)
                taken = self._claim(ids) if ids else []
        except (Superseded, *DATABASE_ERRORS) as error:
            if not isinstance(error, Superseded) and not is_lock_error(error):
                raise
            locked, taken = {}, []
        self.next_due = 0 if locked else _RIVAL_WAIT
        self.add(taken)

    def _choose(self, locked: dict[int, int | None], count: int) -> list[int]:
        """Go deep into few queues, which leaves the others to other workers."""
        chosen: list[Queued] = []
        firsts: dict[int | None, int] = {}
        for queue in locked.values():
            if queue is not None and queue not in firsts and len(chosen) < count:
                front = self._front(queue, count - len(chosen))
                firsts[queue] = front[0].id
                chosen += self._claimable(front) if front[0].id in locked else []
        with self._lock:
            self._touched.update(firsts)
        # A replay makes all its rows due, and so does the expiry of a claim on several.
        if behind := [id_ for id_, queue in locked.items() if firsts.get(queue, id_) != id_]:
            self._rows.filter(id__in=behind).update(due_at=None)
        limits = {"most_items": count + MOST_PER_ROUND, "most_bytes": BYTES_PER_CLAIM}
        return [row.id for row in next(chunks.bounded(chosen, lambda r: r.size, **limits), [])]

    def _front(self, queue: int, count: int) -> list[Queued]:
        """A debounced burst is taken whole, since it makes only one call."""
        front = inbox.select_queue(self.alias, queue, count)
        handler = self.group.handler_for(last := front[-1].type)
        if len(front) < count or not (handler and handler.debounce):
            return front
        rows = inbox.select_queue(self.alias, queue, count + MOST_PER_ROUND)
        return [*rows[:count], *takewhile(lambda row: row.type == last, rows[count:])]

    def _claimable(self, front: list[Queued]) -> list[Queued]:
        """A due first row, and those behind it that wait for nothing else."""
        first = front[0]
        followers = [] if first.retries_alone or first.suspect or first.checks_order else front[1:]
        rows = [first, *takewhile(lambda row: row.only_waits_its_turn, followers)]
        if copies := [row for row in rows if row.owner and not row.suspect]:
            pending = {
                (partition, entry_id)
                for partition in {row.partition for row in copies}
                for entry_id in self.pel.still_pending(partition, [row.entry_id for row in copies])
            }
            rows = list(takewhile(lambda row: (row.partition, row.entry_id) not in pending, rows))
        if first.checks_order and self._key_is_in_use(first):
            rows = []
        if not rows:
            self._rows.filter(id=first.id).update(due_at=DatabaseNow(CHECK_PEL_EVERY))
            self.checks_pel_until = time.monotonic() + CHECK_PEL_EVERY * 1.1
        return rows

    def _key_is_in_use(self, replayed: Queued) -> bool:
        """A later event that is running now would overtake this one, unknown to its check."""
        claimed = self._rows.filter(line=replayed.queue).exclude(run="").exclude(id=replayed.id)
        key = scoped_key(*self._rows.values_list("key", TENANT).get(id=replayed.id))
        return claimed.exists() or self.pel.has_pending_key(key)

    def _claiming(self, claim: str) -> dict[str, Any]:
        expires = DatabaseNow(get_settings().claim_after)
        return {"run": claim, "owner": self.worker, "due_at": expires}

    def _claim(self, ids: list[int]) -> list[Delivery]:
        rows = key_queue.waiting(self.alias, ids)
        counts = {"attempts": F("attempts") + 1, "version": F("version") + 1}
        free = rows.filter(run=Claim.NONE, crashes=0)
        if free.update(**counts, **self._claiming(Claim.SHARED)) < len(ids):
            raise Superseded
        by_id = {row.id: row for row in rows}
        return [Delivery.from_row(self.group, by_id[row_id]) for row_id in ids]

    def _release(self, unused: list[Delivery]) -> None:
        """Delete the rows that are done, give these back, and let their queues move on.

        Both threads call this. What an error leaves undone is kept for the next call.
        """
        finished = self.take_finished()
        with self._lock:
            unused, self._unreleased = [*self._unreleased, *unused], []
            queues, self._touched = self._touched, set()
        served = {delivery.row.home_line for delivery in finished if delivery.row}
        passed_over = {delivery.row.home_line for delivery in unused if delivery.row} - served
        queues |= served
        try:
            if finished:
                key_queue.delete([delivery.row for delivery in finished if delivery.row])
            if unused:
                key_queue.defer(unused)
                key_queue.promote(self.alias, passed_over, keep_turn=True)
            key_queue.promote(self.alias, queues)
        except DATABASE_ERRORS:
            with self._lock:
                self._finished += finished
                self._unreleased += unused
                self._touched |= queues
            raise

    def release_all(self) -> None:
        self._release(self.drop(self.deliveries()))

    def release_unstarted(self) -> None:
        unstarted = self.take_unstarted()
        if unstarted is not None and (unstarted or self._finished or self._unreleased):
            self._release(unstarted)

    def holds_any(self) -> bool:
        return bool(self._held or self._finished or self._unreleased)

    def renew(self) -> None:
        if rows := [delivery.row for delivery in self.deliveries() if delivery.row]:
            # A slow `on_dead` has its row locked. That holds the claim, and must not hold us.
            with guarded_transaction(self.alias):
                ids = list(_locked(key_queue.unchanged(rows)).values_list("id", flat=True))
                self._rows.filter(id__in=ids).update(due_at=DatabaseNow(get_settings().claim_after))

    def expire(self, deliveries: Sequence[Delivery]) -> None:
        """Leave these as a crash would, but without the wait."""
        if rows := [delivery.row for delivery in self.drop(deliveries) if delivery.row]:
            key_queue.unchanged(rows).update(due_at=DatabaseNow())


class SuspectClaims(Claims):
    """One at a time, of the events that may have ended a process."""

    def read(self) -> None:
        self.begin_round()
        self._take(self._select_due(_SPARE_CANDIDATES, suspect=True), 1)

    def _claim(self, ids: list[int]) -> list[Delivery]:
        """An expired claim counts as a crash. It uses an attempt only if the guilt is plain."""
        row = self._rows.get(id=ids[0])
        delivery, expired = Delivery.from_row(self.group, row), row.run
        columns: dict[str, Any] = {"crashes": row.crashes + bool(expired)}
        if expired == Claim.ALONE and columns["crashes"] >= CRASHES_BEFORE_FAILURE:
            delivery.attempt = max(row.attempts, columns["crashes"])
            error = WorkerCrashed(f"Worker {row.owner} died while running only this event.")
            columns |= key_queue.failure_columns(delivery, Failure.of(error, delivery), row.owner)
        elif expired in (Claim.SHARED, Claim.ALONE):
            delivery.attempt -= 1
        exhausted = delivery.handler and delivery.attempt >= delivery.handler.max_attempts
        columns["attempts"] = delivery.attempt + (not exhausted)
        key_queue.update(
            row, **columns, **self._claiming(Claim.BURYING if exhausted else Claim.ALONE)
        )
        row.refresh_from_db(using=self.alias)
        delivery.attempt += 1
        delivery.on_dead_crashed = expired == Claim.BURYING
        return [delivery]
