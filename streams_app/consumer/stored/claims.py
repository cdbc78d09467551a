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
from streams_app.consumer.outcome import Kind, Outcome
from streams_app.consumer.pacing import FLUSH_EVERY, MOST_AT_ONCE
from streams_app.consumer.source import Demand, Source
from streams_app.consumer.stored import queues, requeue
from streams_app.consumer.stored.due import DueInTurns, fairest_first
from streams_app.consumer.stored.key_use import KeyUse, Pel, locked
from streams_app.consumer.stored.transitions import (
    Move,
    move,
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
from streams_app.errors import Superseded
from streams_app.models import StoredEvent

Claim = StoredEvent.ClaimKind
BYTES_PER_CLAIM = 8 * chunks.MIB
CHECK_PEL_EVERY = 0.5
_SPARE_CANDIDATES = 20
_RIVAL_WAIT = 0.05


def _expiry() -> DatabaseNow:
    return DatabaseNow(get_settings().claim_after)


class Claims(Source):
    """Only `renew` is for another thread."""

    def __init__(self, group: Group, worker: str, pel: Pel) -> None:
        self.group = group
        self.worker = worker
        self.alias = group.options.using
        self.pel = pel
        self.look_at = 0.0
        self.suspects_due = False
        self.checks_pel_until = 0.0
        """A row waits only for an entry to leave the PEL, so a burst is not over."""
        self.snoozed_before: int | None = None
        """If set, rows that were snoozed since are left alone."""
        self.flush_at = 0.0
        self._key_use = KeyUse(group, pel)
        self._in_turns = DueInTurns(group)
        self._held: dict[Delivery, None] = {}
        # What `flush` has yet to delete, give back and promote.
        self._finished: list[Delivery] = []
        self._unused: list[Delivery] = []
        self._touched: set[int | None] = set()

    def __bool__(self) -> bool:
        return bool(self._held) or self.has_unflushed

    @property
    def has_unflushed(self) -> bool:
        return bool(self._finished or self._unused or self._touched)

    @property
    def is_behind(self) -> bool:
        return time.monotonic() >= self.look_at

    def take(self, demand: Demand) -> list[Delivery]:
        """Claim due rows and those behind them. Suspects are left for a process of their own."""
        self.flush(at_once=True)
        if not self.is_behind:
            return []
        limit = demand.events + _SPARE_CANDIDATES
        candidates = self._select_due(limit)
        self.suspects_due = any(row.suspect and row.wait <= 0 for row in candidates)
        if self.suspects_due:
            candidates = self._select_due(limit, suspect=False)
        if len(due := [row for row in candidates if row.wait <= 0]) > 1:
            candidates = self._fairest(due, limit, demand)
        return self._take(candidates, demand)

    def _fairest(self, oldest: list[inbox.Due], limit: int, demand: Demand) -> list[inbox.Due]:
        if len(oldest) < limit:
            return fairest_first(oldest, demand.load(), demand.standings)
        # The index of turns misses those from before there were any.
        without_turns = [row for row in oldest if row.turn < 0][: demand.events // 2 + 1]
        chosen = self._in_turns.choose(demand.events, demand.load(), demand.standings)
        return list({row.id: row for row in [*without_turns, *chosen, *oldest]}.values())[:limit]

    def done(self, outcome: Outcome) -> None:
        if outcome.kind in (Kind.PROCESSED, Kind.DUPLICATE, Kind.SKIPPED):
            self._finished += self._drop(outcome.deliveries)
        else:
            self._touched.update(delivery.queue for delivery in self._drop(outcome.deliveries))

    def take_back(self, deliveries: Sequence[Delivery]) -> None:
        self._unused += self._drop(deliveries)

    def _drop(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """Return those that were held."""
        return [d for d in deliveries if self._held.pop(d, False) is None]

    def distrust(self) -> None:
        """The database may have lost what was finished. If not, those turn out as duplicates."""
        self._finished, self._unused = [], [*self._unused, *self._finished]
        self.look_at = 0.0

    def flush(self, *, at_once: bool) -> None:
        """Delete the rows that are done, give the unused back, and let their queues move on."""
        if not self.has_unflushed or not (at_once or time.monotonic() >= self.flush_at):
            return
        queues.finish(self._finished)
        if abandoned := [d.row for d in self._unused if d.row and d.is_abandoned]:
            move(unchanged(abandoned), Move.RENEW, claim_expires_at=DatabaseNow())
        if unused := [delivery for delivery in self._unused if not delivery.is_abandoned]:
            queues.defer(unused)
        served = {delivery.queue for delivery in self._finished}
        queues.promote(self.alias, {d.queue for d in unused} - served, keep_turn=True)
        queues.promote(self.alias, self._touched | served)
        self._finished, self._unused, self._touched = [], [], set()
        self.look_at, self.flush_at = 0.0, time.monotonic() + FLUSH_EVERY

    def _select_due(self, limit: int, suspect: bool | None = None) -> list[inbox.Due]:
        stream, group = self.group.stored_as
        return inbox.select_due(self.alias, stream, group, limit, suspect, self.snoozed_before)

    def _take(self, candidates: list[inbox.Due], demand: Demand) -> list[Delivery]:
        if not (due := [row.id for row in candidates if row.wait <= 0]):
            wait = candidates[0].wait / SECOND if candidates else math.inf
            self.look_at = time.monotonic() + wait
            return []
        is_due = Q(due_at__lte=DatabaseNow()) | Q(claim_expires_at__lte=DatabaseNow())
        try:
            with guarded_transaction(self.alias):
                rows = locked(with_ids(self.alias, due).filter(is_due))
                found = dict(rows.values_list("id", "active_queue"))
                held = {row_id: found[row_id] for row_id in due if row_id in found}
                ids = self._choose(held, demand)
                taken = self._claim(ids) if ids else []
        except (Superseded, *DATABASE_ERRORS) as error:
            if not isinstance(error, Superseded) and not is_lock_error(error):
                raise
            held, taken = {}, []
        self.look_at = 0.0 if held else time.monotonic() + _RIVAL_WAIT
        # User code reads them only now, so that the claim shows a crash in it too.
        self._held.update(dict.fromkeys(deliveries := self._deliveries(taken)))
        return deliveries

    def _choose(self, held: dict[int, int | None], demand: Demand) -> list[int]:
        """Go as deep into each queue as a slot soon gets, and leave the others to other workers."""
        chosen, came_back, firsts = list[Queued](), list[Queued](), dict[int | None, int]()
        names = [queue for queue in dict.fromkeys(held.values()) if queue is not None]
        fronts = (
            inbox.select_fronts(self.alias, names[: demand.events]) if demand.depth == 1 else {}
        )
        for queue in names:
            if (left := demand.events - len(chosen) - len(came_back)) <= 0:
                break
            front = self._front(queue, min(left, demand.depth), fronts.get(queue))
            firsts[queue] = front[0].id
            if front[0].id in held and front[0].checks_order:
                came_back.append(front[0])
            elif front[0].id in held:
                chosen += self._claimable(front)
            else:
                self._touched.add(queue)
        # A replay makes all its rows due, and so does the expiry of a claim on several.
        if behind := [id_ for id_, queue in held.items() if firsts.get(queue, id_) != id_]:
            move(with_ids(self.alias, behind), Move.SEND_BACK)
        chosen += self._in_their_places(came_back[: chunks.CHUNK]) if came_back else []
        limits = {"most_items": demand.events + MOST_AT_ONCE, "most_bytes": BYTES_PER_CLAIM}
        return [row.id for row in next(chunks.bounded(chosen, lambda r: r.size, **limits), [])]

    def _in_their_places(self, came_back: list[Queued]) -> list[Queued]:
        """Those that may be claimed. Requeued ones are confirmed now, and claimed next time."""
        free = self._key_use.free(came_back)
        self._touched.update(row.queue for row in came_back if row.requeued)
        self._postpone([row.id for row in came_back if row.id not in free])
        if keys := {free[row.id] for row in came_back if row.id in free and row.requeued}:
            requeue.confirm(self.group, keys)
        return [row for row in came_back if row.id in free and not row.requeued]

    def _postpone(self, ids: list[int]) -> None:
        if ids:
            move(with_ids(self.alias, ids), Move.RESCHEDULE, due_at=DatabaseNow(CHECK_PEL_EVERY))
            self.checks_pel_until = time.monotonic() + CHECK_PEL_EVERY * 1.1

    def _front(self, queue: int, count: int, first: Queued | None) -> list[Queued]:
        """A debounced burst is taken whole, since it makes only one call."""
        front = [first] if first else inbox.select_queue(self.alias, queue, count)
        handler = self.group.handler_for(last := front[-1].type)
        if len(front) < count or not (handler and handler.debounce):
            return front
        rows = inbox.select_queue(self.alias, queue, count + MOST_AT_ONCE)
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

    def renew(self) -> None:
        for rows in chunks.in_chunks([d.row for d in list(self._held) if d.row]):
            # A slow `on_dead` has its row locked. That holds the claim, and must not hold us.
            with guarded_transaction(self.alias):
                ids = list(locked(unchanged(rows)).values_list("id", flat=True))
                move(with_ids(self.alias, ids), Move.RENEW, claim_expires_at=_expiry())


def expire_claims_of(group: Group, workers: Iterable[str]) -> None:
    """They are dead."""
    claimed = rows_on(group.options.using).filter(claim_expires_at__gt=DatabaseNow())
    for name in workers:
        theirs = claimed.filter(claimed_by=name)
        found = theirs.values_list("id", "stream", "group")
        for ids in chunks.in_chunks([row[0] for row in found if row[1:] == group.stored_as]):
            move(theirs.filter(id__in=ids), Move.RENEW, claim_expires_at=DatabaseNow())
