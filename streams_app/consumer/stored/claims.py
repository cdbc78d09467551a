"""The stored events that one consumer holds.

A claim is committed before the handler starts, and renewed by a heartbeat. One that expires
therefore proves that its process died.
"""

import math
import time
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from django.db.models import F, Q

from streams_app.conf import get_settings
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.failure import Failure
from streams_app.consumer.held import Held
from streams_app.consumer.outcome import Kind, Outcome
from streams_app.consumer.pacing import MOST_PER_ROUND, RoundSize
from streams_app.consumer.source import Source
from streams_app.consumer.stored import columns, queues, requeue
from streams_app.consumer.stored.key_use import KeyUse, Pel, locked
from streams_app.consumer.stored.transitions import (
    Move,
    move,
    move_one,
    rows_on,
    unchanged,
    with_ids,
)
from streams_app.core import chunks
from streams_app.core.clock import SECOND
from streams_app.core.declarations import Group
from streams_app.db import inbox
from streams_app.db.clock import DatabaseNow
from streams_app.db.errors import DATABASE_ERRORS, is_lock_error
from streams_app.db.inbox import Queued
from streams_app.db.transactions import guarded_transaction
from streams_app.errors import Superseded, WorkerCrashed
from streams_app.models import StoredEvent

Claim = StoredEvent.ClaimKind
BYTES_PER_CLAIM = 8 * chunks.MIB
CRASHES_BEFORE_FAILURE = 3
"""Fewer may be bad luck: a deploy or the kernel can kill any process."""
CHECK_PEL_EVERY = 0.5
_SPARE_CANDIDATES = 20
_RIVAL_WAIT = 0.05


def _expiry() -> DatabaseNow:
    return DatabaseNow(get_settings().claim_after)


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
        self._key_use = KeyUse(group, pel)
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
                self._touched.update(row.queue for row in rows)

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
        is_due = Q(due_at__lte=DatabaseNow()) | Q(claim_expires_at__lte=DatabaseNow())
        try:
            with guarded_transaction(self.alias):
                rows = locked(with_ids(self.alias, due).filter(is_due)).order_by("due_at", "id")
                held = dict(rows.values_list("id", "active_queue"))
                ids = self._choose(held, count)
                taken = self._claim(ids) if ids else []
        except (Superseded, *DATABASE_ERRORS) as error:
            if not isinstance(error, Superseded) and not is_lock_error(error):
                raise
            held, taken = {}, []
        self.next_due = 0 if held else _RIVAL_WAIT
        # User code reads them only now, so that the claim shows a crash in it too.
        self.add(self._deliveries(taken))

    def _choose(self, held: dict[int, int | None], count: int) -> list[int]:
        """Go deep into few queues, which leaves the others to other workers."""
        chosen, came_back, firsts = list[Queued](), list[Queued](), dict[int | None, int]()
        for queue in held.values():
            if queue is not None and queue not in firsts and len(chosen) + len(came_back) < count:
                front = self._front(queue, count - len(chosen))
                firsts[queue] = front[0].id
                if front[0].id in held and front[0].checks_order:
                    came_back.append(front[0])
                elif front[0].id in held:
                    chosen += self._claimable(front)
        with self._lock:
            self._touched.update(firsts)
        # A replay makes all its rows due, and so does the expiry of a claim on several.
        if behind := [id_ for id_, queue in held.items() if firsts.get(queue, id_) != id_]:
            move(with_ids(self.alias, behind), Move.SEND_BACK)
        chosen += self._in_their_places(came_back[: chunks.CHUNK]) if came_back else []
        limits = {"most_items": count + MOST_PER_ROUND, "most_bytes": BYTES_PER_CLAIM}
        return [row.id for row in next(chunks.bounded(chosen, lambda r: r.size, **limits), [])]

    def _in_their_places(self, came_back: list[Queued]) -> list[Queued]:
        """Those that may be claimed. Requeued ones are confirmed now, and claimed next time."""
        free = self._key_use.free(came_back)
        self._postpone([row.id for row in came_back if row.id not in free])
        if keys := {free[row.id] for row in came_back if row.id in free and row.requeued}:
            requeue.confirm(self.group, keys)
        return [row for row in came_back if row.id in free and not row.requeued]

    def _postpone(self, ids: list[int]) -> None:
        if ids:
            move(with_ids(self.alias, ids), Move.RESCHEDULE, due_at=DatabaseNow(CHECK_PEL_EVERY))
            self.checks_pel_until = time.monotonic() + CHECK_PEL_EVERY * 1.1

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
        followers = [] if first.leads_alone else front[1:]
        rows = [first, *takewhile(lambda row: row.only_waits_its_turn, followers)]
        if copies := [row for row in rows if row.copy_of and not row.suspect]:
            pending = {
                (partition, entry_id)
                for partition in {row.partition for row in copies}
                for entry_id in self.pel.still_pending(partition, [row.entry_id for row in copies])
            }
            rows = list(takewhile(lambda row: (row.partition, row.entry_id) not in pending, rows))
        self._postpone([] if rows else [first.id])
        return rows

    def _claiming(self, kind: str) -> dict[str, Any]:
        return {"claim_kind": kind, "claimed_by": self.worker, "claim_expires_at": _expiry()}

    def _claim(self, ids: list[int]) -> list[StoredEvent]:
        rows = with_ids(self.alias, ids)
        kept = {"waits_for": F("waits_for"), "updated_at": F("updated_at")}
        values = {"attempts": F("attempts") + 1, **kept, **self._claiming(Claim.SHARED)}
        if move(rows.filter(claim_kind=Claim.NONE, crashes=0), Move.CLAIM, **values) < len(ids):
            raise Superseded
        by_id = {row.id: row for row in rows}
        return [by_id[row_id] for row_id in ids]

    def _deliveries(self, rows: list[StoredEvent]) -> list[Delivery]:
        return Delivery.from_rows(self.group, rows)

    def _release(self, unused: list[Delivery]) -> None:
        """Delete the rows that are done, give these back, and let their queues move on.

        Both threads call this. What an error leaves undone is kept for the next call.
        """
        finished = self.take_finished()
        with self._lock:
            unused, self._unreleased = [*self._unreleased, *unused], []
            touched, self._touched = self._touched, set()
        served = {delivery.row.queue for delivery in finished if delivery.row}
        passed_over = {delivery.row.queue for delivery in unused if delivery.row} - served
        touched |= served
        try:
            if finished:
                queues.finish(finished)
            if unused:
                queues.defer(unused)
                queues.promote(self.alias, passed_over, keep_turn=True)
            queues.promote(self.alias, touched)
        except DATABASE_ERRORS:
            with self._lock:
                self._finished += finished
                self._unreleased += unused
                self._touched |= touched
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
                ids = list(locked(unchanged(rows)).values_list("id", flat=True))
                move(with_ids(self.alias, ids), Move.RENEW, claim_expires_at=_expiry())

    def expire(self, deliveries: Sequence[Delivery]) -> None:
        """Leave these as a crash would, but without the wait."""
        if rows := [delivery.row for delivery in self.drop(deliveries) if delivery.row]:
            move(unchanged(rows), Move.RENEW, claim_expires_at=DatabaseNow())


def expire_claims_of(group: Group, workers: Iterable[str]) -> None:
    """They are dead. Each thread's name begins with its worker's."""
    claimed = rows_on(group.options.using).filter(claim_expires_at__gt=DatabaseNow())
    for name in workers:
        theirs = Q(claimed_by=name) | Q(claimed_by__startswith=f"{name}#")
        found = claimed.filter(theirs).values_list("id", "stream", "group")
        if ids := [row[0] for row in found if row[1:] == group.stored_as]:
            move(claimed.filter(theirs, id__in=ids), Move.RENEW, claim_expires_at=DatabaseNow())


class SuspectClaims(Claims):
    """One at a time, of the events that may have ended a process."""

    _died_while_dead_lettering = False

    def read(self) -> None:
        self.begin_round()
        self._take(self._select_due(_SPARE_CANDIDATES, suspect=True), 1)

    def _claim(self, ids: list[int]) -> list[StoredEvent]:
        """An expired claim counts as a crash. It uses an attempt only if the event ran alone."""
        row = with_ids(self.alias, ids[:1]).get()
        delivery, expired = Delivery.from_row(self.group, row, is_trusted=False), row.claim_kind
        values: dict[str, Any] = {"crashes": row.crashes + bool(expired)}
        if expired == Claim.ALONE and values["crashes"] >= CRASHES_BEFORE_FAILURE:
            worker, delivery.attempt = (
                row.claimed_by or row.copy_of,
                max(row.attempts, values["crashes"]),
            )
            error = WorkerCrashed(f"Worker {worker} died while running only this event.")
            values |= columns.of_failure(delivery, Failure.of(error, delivery), worker)
        elif expired in (Claim.SHARED, Claim.ALONE):
            delivery.attempt -= 1
        handler = self.group.handler_for(row.type)
        exhausted = delivery.attempt >= (
            handler.max_attempts if handler else CRASHES_BEFORE_FAILURE
        )
        values |= {"attempts": delivery.attempt + (not exhausted), "waits_for": row.waits_for}
        values |= self._claiming(Claim.DEAD_LETTERING if exhausted else Claim.ALONE)
        move_one(row, Move.CLAIM, **values)
        row.refresh_from_db(using=self.alias)
        self._died_while_dead_lettering = expired == Claim.DEAD_LETTERING
        return [row]

    def _deliveries(self, rows: list[StoredEvent]) -> list[Delivery]:
        died = self._died_while_dead_lettering
        deliveries = [Delivery.from_row(self.group, row, is_trusted=not died) for row in rows]
        for row, delivery in zip(rows, deliveries, strict=True):
            delivery.attempt += row.claim_kind == Claim.DEAD_LETTERING
            delivery.on_dead_crashed = died
        return deliveries
