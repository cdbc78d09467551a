"""Account for outbox rows, a page at a time, from one group's records."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from django.db.models import QuerySet

from streams_app.broker import Broker, StreamKey
from streams_app.conf import get_settings
from streams_app.consumer import dedup, key_queue
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.outboxes import delivery_of
from streams_app.consumer.plan import Subscription
from streams_app.consumer.planner import start_of
from streams_app.consumer.restore import load_rows
from streams_app.core import clock
from streams_app.core.declarations import Group, matches
from streams_app.core.entries import position_at, position_instant, to_position
from streams_app.db import catalog, identity, inbox, paging
from streams_app.db.transactions import guarded_transaction
from streams_app.models import (
    AuditRecord,
    FailedEvent,
    GroupRecord,
    Lane,
    OutboxEvent,
    ProcessedEvent,
)
from streams_app.outbox.cursor import anchors_of, sent_rows
from streams_app.outbox.progress import Progress

PAGE = 1000


class Verdict(StrEnum):
    APPLIED = "applied"
    DUPLICATE = "duplicate"
    SKIPPED = "skipped"
    ON_ITS_WAY = "on_its_way"
    WAITING = "waiting"
    DEAD = "dead"
    DISCARDED = "discarded"
    HOLE = "holes"


_BY_STATE = {
    FailedEvent.State.WAITING.value: Verdict.WAITING,
    FailedEvent.State.DEAD.value: Verdict.DEAD,
    FailedEvent.State.RESOLVED.value: Verdict.APPLIED,
    FailedEvent.State.DISCARDED.value: Verdict.DISCARDED,
}


class Reach(NamedTuple):
    """How far a group has come on one partition, in one look at Redis."""

    done: int
    """Up to here, an event must have an outcome."""
    began_after: int
    has_backlog: bool


class Page(NamedTuple):
    through: int
    counts: Counter[Verdict]
    holes: list[int]
    """The IDs of their outbox rows."""


def place_of(cursor: Lane) -> str:
    """Its name among an `AuditRecord`'s positions."""
    return f"{cursor.alias} {cursor.partition}"


def _by_attempt(attempt: int) -> Verdict:
    return Verdict.APPLIED if attempt else Verdict.SKIPPED  # Debounced.


class Ledger:
    """One group against one outbox, on one partition."""

    def __init__(self, group: Group, record: GroupRecord, cursor: Lane, key: StreamKey) -> None:
        self.group = group
        self.record = record
        self.cursor = cursor
        self.key = key
        self.alias = cursor.alias
        self.name = place_of(cursor)
        self.rows = sent_rows(self.alias, cursor.stream, cursor.partition)
        self.repeats_expire_through = 0
        """Up to here, a repeat that has no dedup row may have outlived it."""

    def reach(self) -> Reach:
        """Ask this before reading the records, so that whatever it covers has committed."""
        group, partition = self.group, self.cursor.partition
        self.cursor.refresh_from_db(using=self.alias, fields=["mark"])
        state = self.key.inspect(anchors_of(self.cursor))
        progress = Progress([group], [partition])
        row, at = progress.checkpoint(group, partition), state.groups.get(group.stored_name)
        if row is None:  # No worker of this release has served it.
            began = position_at(clock.to_instant(self.record.registered_at))
            return Reach(
                0 if at is None or at.note else min(at.acknowledged, self.cursor.mark), began, True
            )
        if at is None or progress.is_behind(group, partition, state):
            return Reach(row.through, row.began_after, True)
        # A deleted entry just before a pending one may be about to be restored.
        done = min(at.acknowledged, row.through) if at.pending else at.acknowledged
        has_backlog = bool(state.length) and done < to_position(state.last_id)
        if not has_backlog:  # What has left Redis and will not be resent is not on its way.
            done = max(done, self.cursor.mark)
        # The relay is about to resend what Redis has lost beyond its cursor.
        return Reach(
            done if state.intact else min(done, self.cursor.mark), row.began_after, has_backlog
        )

    def pages(self, after: int, reach: Reach, *, to_the_end: bool) -> Iterator[Page]:
        rows = self.rows.filter(position__gt=after)
        rows = rows if to_the_end else rows.filter(position__lte=reach.done)
        for page in paging.pages(rows, "position", "type", "business_hash", "event_id", size=PAGE):
            yield self._account(page, reach)

    def _account(self, page: Sequence[tuple[int, int, str, int, str]], reach: Reach) -> Page:
        """Most rows are settled by their own dedup row, without reading their data."""
        group, counts, holes = self.group, Counter[Verdict](), list[int]()
        handled = {name for name in {row[2] for row in page} if group.handler_for(name)}
        wanted = [row for row in page if row[2] in handled]
        counts[Verdict.SKIPPED] += len(page) - len(wanted)
        hashes = {row[3] for row in wanted}
        applied = inbox.select_applied_events(group.options.using, group.stored_name, hashes)
        doubtful = []
        for position, row_id, _, _, event_id in wanted:
            if event_id in applied:
                counts[_by_attempt(applied[event_id])] += 1
            elif position > reach.done:
                counts[Verdict.ON_ITS_WAY] += 1
            else:
                doubtful.append(row_id)
        for rows in load_rows(self.alias, doubtful):
            for row, verdict in zip(rows, self._look_closely(rows, reach), strict=True):
                counts[verdict] += 1
                holes += [row.id] if verdict is Verdict.HOLE else []
        return Page(page[-1][0], counts, holes)

    def deliveries(self, rows: Sequence[OutboxEvent]) -> list[Delivery]:
        token, partition = identity.token_of(self.alias), self.cursor.partition
        return [delivery_of(self.group, r, partition, r.first_position or 0, token) for r in rows]

    def _look_closely(self, rows: Sequence[OutboxEvent], reach: Reach) -> list[Verdict]:
        alias, deliveries = self.group.options.using, self.deliveries(rows)
        # A stored event gets its dedup row before it loses its own, so read them in this order.
        stored = key_queue.rows_on(alias).filter(identity__in=[d.identity for d in deliveries])
        states = dict(stored.values_list("identity", "state"))
        found = {d: _BY_STATE[states[d.identity]] for d in deliveries if d.identity in states}
        dedup.prepare(rest := [delivery for delivery in deliveries if delivery not in found])
        for delivery, applied in dedup.find(rest).items():
            if applied.event_id == dedup.row_of(delivery).event_id:
                found[delivery] = Verdict.APPLIED
            elif applied.is_repeated_by(delivery):
                found[delivery] = Verdict.DUPLICATE
        left = {row: d for row, d in zip(rows, deliveries, strict=True) if d not in found}
        if left:
            found |= self._unrecorded(left, reach)
        return [found[delivery] for delivery in deliveries]

    def _unrecorded(
        self, left: dict[OutboxEvent, Delivery], reach: Reach
    ) -> dict[Delivery, Verdict]:
        subscription, found = Subscription(start=start_of(self.record)), {}
        may_expire = get_settings().keep_business_ids is not None
        for row, delivery in left.items():
            own_id = delivery.dedup_row is not None and not delivery.dedup_row.generated_id
            if row.position <= reach.began_after or not (
                subscription.wants(delivery) and self._is_owed(row)
            ):
                found[delivery] = Verdict.SKIPPED
            elif row.state != OutboxEvent.State.SENT or row.position > reach.done:
                found[delivery] = Verdict.ON_ITS_WAY  # The relay has just moved it.
            elif may_expire and own_id and row.position <= self.repeats_expire_through:
                found[delivery] = Verdict.DUPLICATE
        unexplained = {row: delivery for row, delivery in left.items() if delivery not in found}
        # An earlier release may have filed it under another `once_per`.
        earlier = ProcessedEvent.objects.using(self.group.options.using).filter(
            key_hash__in={row.key_hash for row in unexplained},
            event_id__in=[row.event_id for row in unexplained],
            group=self.group.stored_name,
        )
        attempts = dict(earlier.values_list("event_id", "attempt"))
        for row, delivery in unexplained.items():
            known = row.event_id in attempts
            found[delivery] = _by_attempt(attempts[row.event_id]) if known else Verdict.HOLE
        return found

    def _is_owed(self, row: OutboxEvent) -> bool:
        """Whether the group subscribed to its type when it was sent, and has ever since."""
        sent_at = position_instant(row.first_position or 0)
        subscriptions = (self.record.subscribed_at or {}).items()
        return any(since <= sent_at and matches(row.type, [p]) for p, (since, _) in subscriptions)


def ledgers(broker: Broker, group: Group, aliases: Sequence[str]) -> list[Ledger]:
    record = catalog.group_record(*group.stored_as).exclude(registered_at=None).first()
    stream = group.stream.name
    return [
        Ledger(group, record, cursor, StreamKey(broker, stream, cursor.partition))
        for alias in aliases
        for cursor in Lane.objects.using(alias).filter(stream=stream).order_by("partition")
        if record is not None
    ]


def audit_record(group: Group) -> "QuerySet[AuditRecord]":
    rows = AuditRecord.objects.using(group.options.using)
    record = rows.filter(group_identity=catalog.group_identity(*group.stored_as))
    if not record.exists():
        with guarded_transaction(rows.db):
            new = AuditRecord(group_identity=catalog.group_identity(*group.stored_as))
            rows.bulk_create([new], ignore_conflicts=True)
    return record
