"""Account for outbox rows, a page at a time, from one group's records."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from django.db.models import QuerySet

from streams_app.broker import Broker, StreamKey
from streams_app.conf import get_settings
from streams_app.consumer import dedup
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.outboxes import delivery_of, load_rows
from streams_app.consumer.stored import owed
from streams_app.consumer.stored.owed import Verdict
from streams_app.core import clock
from streams_app.core.declarations import Group, matches
from streams_app.core.entries import position_at, position_instant, to_position
from streams_app.db import catalog, identity, inbox, paging
from streams_app.db.inbox import Processed
from streams_app.db.transactions import guarded_transaction
from streams_app.models import (
    AuditRecord,
    GroupRecord,
    OutboxEvent,
    PartitionCursor,
    ProcessedEvent,
)
from streams_app.outbox.cursor import anchors_of, sent_rows
from streams_app.outbox.progress import Progress

PAGE = 1000


ON_ITS_WAY, HOLES = "on_its_way", "holes"
"""An event that is owed is one or the other."""
COLUMNS = (
    *(Verdict.APPLIED, Verdict.DUPLICATE, Verdict.SKIPPED, ON_ITS_WAY),
    *(Verdict.WAITING, Verdict.DEAD, Verdict.DISCARDED, HOLES),
)


class Reach(NamedTuple):
    """How far a group has come on one partition, in one look at Redis."""

    done: int
    """Up to here, an event must have an outcome."""
    began_after: int
    has_backlog: bool


class Row(NamedTuple):
    """An outbox row, without its data."""

    position: int
    id: int
    type: str
    business_hash: int
    event_id: str
    key_hash: int
    tenant: str | None
    first_position: int


class Page(NamedTuple):
    through: int
    counts: Counter[str]
    holes: list[int]
    """The IDs of their outbox rows."""
    processed: list[tuple[Row, Processed]]
    """The events that have a dedup row of their own."""


def place_of(cursor: PartitionCursor) -> str:
    """Its name among an `AuditRecord`'s positions."""
    return f"{cursor.alias} {cursor.partition}"


def verdict_of(attempt: int) -> Verdict:
    return Verdict.APPLIED if attempt else Verdict.SKIPPED  # Debounced.


def was_subscribed(record: GroupRecord, event_type: str, first_position: int) -> bool:
    """Whether the group subscribed to that type when the event was sent, and has ever since."""
    sent_at, subscriptions = position_instant(first_position), (record.subscribed_at or {}).items()
    return any(since <= sent_at and matches(event_type, [p]) for p, (since, _) in subscriptions)


def own_dedup_rows(group: Group, deliveries: Sequence[Delivery]) -> dict[str, Processed]:
    """By event ID, also where they are filed under a `once_per` value."""
    dedup.prepare(deliveries)
    hashes = {d.dedup_row.business_hash for d in deliveries if d.dedup_row}
    return inbox.select_applied_events(group.options.using, *group.stored_as, hashes)


class Ledger:
    """One group against one outbox, on one partition."""

    def __init__(
        self, group: Group, record: GroupRecord, cursor: PartitionCursor, key: StreamKey
    ) -> None:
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
        self.cursor.refresh_from_db(using=self.alias, fields=["acked_through"])
        state = self.key.inspect(anchors_of(self.cursor))
        progress = Progress([group], [partition])
        row, at = progress.checkpoint(group, partition), state.groups.get(group.stored_name)
        if row is None:  # No worker of this release has served it.
            began = position_at(clock.to_instant(self.record.registered_at))
            return Reach(
                0 if at is None or at.note else min(at.acknowledged, self.cursor.acked_through),
                began,
                True,
            )
        if at is None or progress.needs_rewind(group, partition, state):
            return Reach(row.through, row.began_after, True)
        # A deleted entry just before a pending one may be about to be restored.
        done = min(at.acknowledged, row.through) if at.pending else at.acknowledged
        has_backlog = bool(state.length) and done < to_position(state.last_id)
        if not has_backlog:  # What has left Redis and will not be resent is not on its way.
            done = max(done, self.cursor.acked_through)
        # The relay is about to resend what Redis has lost beyond its cursor.
        return Reach(
            done if state.intact else min(done, self.cursor.acked_through),
            row.began_after,
            has_backlog,
        )

    def passed(self) -> int:
        """Up to here, no event will reach the group by itself any more."""
        reach = self.reach()
        if Progress([self.group], [self.cursor.partition]).checkpoint(
            self.group, self.cursor.partition
        ):
            return max(reach.done, reach.began_after)
        state = self.key.inspect()  # It has yet to start, and will do so at the head.
        return max(
            reach.done, min(self.cursor.acked_through, state.head - 1 if state.length else 2**63)
        )

    def pages(self, after: int, reach: Reach, *, to_the_end: bool) -> Iterator[Page]:
        rows = self.rows.filter(position__gt=after)
        rows = rows if to_the_end else rows.filter(position__lte=reach.done)
        for page in paging.pages(rows, "position", *Row._fields[2:], size=PAGE):
            yield self._account(list(map(Row._make, page)), reach)

    def _account(self, page: Sequence[Row], reach: Reach) -> Page:
        """Most rows are settled by their own dedup row, without reading their data."""
        group, found = self.group, Page(page[-1].position, Counter(), [], [])
        handled = {name for name in {row.type for row in page} if group.handler_for(name)}
        wanted = [row for row in page if row.type in handled]
        found.counts[Verdict.SKIPPED] += len(page) - len(wanted)
        hashes, doubtful = {row.business_hash for row in wanted}, []
        applied = inbox.select_applied_events(group.options.using, *group.stored_as, hashes)
        for row in wanted:
            if own := applied.get(row.event_id):
                found.processed.append((row, own))
                found.counts[verdict_of(own.attempt)] += 1
            elif row.position > reach.done:
                found.counts[ON_ITS_WAY] += 1
            else:
                doubtful.append(row.id)
        for rows in load_rows(self.alias, doubtful):
            self._look_closely(rows, reach, found)
        return found

    def _look_closely(self, rows: Sequence[OutboxEvent], reach: Reach, found: Page) -> None:
        token, partition = identity.token_of(self.alias), self.cursor.partition
        each = {delivery_of(self.group, r, partition, r.position, token): r for r in rows}
        verdicts: dict[Delivery, str] = dict(
            owed.judge(list(each), owed.subscription_of(self.group))
        )
        unrecorded = {d: row for d, row in each.items() if verdicts[d] is Verdict.OWED}
        verdicts |= self._explain(unrecorded, reach) if unrecorded else {}
        own = own_dedup_rows(self.group, [d for d in each if verdicts[d] is Verdict.APPLIED])
        for delivery, row in each.items():
            found.counts[verdicts[delivery]] += 1
            found.holes.extend([row.id] if verdicts[delivery] == HOLES else [])
            if row.event_id in own:
                without_data = Row._make(getattr(row, name) for name in Row._fields)
                found.processed.append((without_data, own[row.event_id]))

    def _explain(
        self, unrecorded: dict[Delivery, OutboxEvent], reach: Reach
    ) -> dict[Delivery, str]:
        """Why these have no outcome on record."""
        found: dict[Delivery, str] = {}
        may_expire = get_settings().keep_business_ids is not None
        for delivery, row in unrecorded.items():
            own_id = delivery.dedup_row is not None and not delivery.dedup_row.generated_id
            is_wanted = was_subscribed(self.record, row.type, row.first_position or 0)
            if row.position <= reach.began_after or not is_wanted:
                found[delivery] = Verdict.SKIPPED
            elif row.state != OutboxEvent.State.SENT or row.position > reach.done:
                found[delivery] = ON_ITS_WAY  # The relay has just moved it.
            elif may_expire and own_id and row.position <= self.repeats_expire_through:
                found[delivery] = Verdict.DUPLICATE
        unexplained = {d: row for d, row in unrecorded.items() if d not in found}
        # An earlier release may have filed it under another `once_per`.
        earlier = ProcessedEvent.objects.using(self.group.options.using).filter(
            key_hash__in={row.key_hash for row in unexplained.values()},
            event_id__in=[row.event_id for row in unexplained.values()],
            group=self.group.stored_name,
        )
        attempts = dict(earlier.values_list("event_id", "attempt"))
        for delivery, row in unexplained.items():
            known = row.event_id in attempts
            found[delivery] = verdict_of(attempts[row.event_id]) if known else HOLES
        return found


def ledgers(broker: Broker, group: Group, aliases: Sequence[str]) -> list[Ledger]:
    record = catalog.group_record(*group.stored_as).exclude(registered_at=None).first()
    stream = group.stream.name
    return [
        Ledger(group, record, cursor, StreamKey(broker, stream, cursor.partition))
        for alias in aliases
        for cursor in PartitionCursor.objects.using(alias)
        .filter(stream=stream)
        .order_by("partition")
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
