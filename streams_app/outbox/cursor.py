"""The relay's hold on one Redis key: append to it, notice what it lost, and track its groups."""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from django.db.models import Case, F, Max, Q, QuerySet, When

from streams_app.broker import Anchor, Broker, KeyState, StreamKey
from streams_app.conf import get_settings
from streams_app.core import clock
from streams_app.core.codec import origin_text
from streams_app.core.declarations import registry
from streams_app.core.entries import position_at, to_entry_id, to_position
from streams_app.db import paging
from streams_app.db.clock import session_now
from streams_app.db.leases import HeldLease
from streams_app.db.outbox import holds_relay_lease, mark_sent
from streams_app.models import OutboxEvent, PartitionCursor
from streams_app.outbox.ready import ReadyRow

State = OutboxEvent.State
CHUNK = 400


class LeaseLost(Exception):
    """Another relay has taken over this outbox."""


def sent_rows(alias: str, stream: str, partition: int) -> QuerySet[OutboxEvent]:
    rows = OutboxEvent.objects.using(alias).filter(stream=stream, partition=partition)
    return rows.filter(state=State.SENT).order_by("position")


def lost_rows(alias: str, stream: str) -> QuerySet[OutboxEvent]:
    return OutboxEvent.objects.using(alias).filter(state=State.LOST, stream=stream, partition=0)


def unsent_rows(alias: str, stream: str) -> QuerySet[OutboxEvent]:
    rows = OutboxEvent.objects.using(alias).filter(state=State.UNSENT, stream=stream)
    return rows.filter(partition=0, position=0)


def anchors_of(row: PartitionCursor) -> list[Anchor]:
    """The oldest and the last entry that some group still needs, if there are any.

    Redis loses a head or a tail, so if these two are there, all between are.
    """
    sent = sent_rows(row.alias, row.stream, row.partition).filter(position__gt=row.acked_through)
    first = (rows := sent.values_list("position", "event_id")).first()
    return [Anchor(*first), Anchor(*rows.last() or first)] if first else []


def earlier_layouts_end(row: PartitionCursor) -> int:
    """The last position that this key got under an earlier count of partitions, or 0."""
    cursors = PartitionCursor.objects.using(row.alias).filter(stream=row.stream, generation__gt=1)
    if not (change := cursors.aggregate(at=Max("starts_after"))["at"]):
        return 0
    earlier = sent_rows(row.alias, row.stream, row.partition).filter(position__lte=change)
    return earlier.values_list("position", flat=True).last() or 0


class PartitionWriter:
    """Every write is one statement behind the lease, so a frozen relay holds no database lock."""

    def __init__(self, row: PartitionCursor, broker: Broker, lease: HeldLease, token: str) -> None:
        self.row = row
        self.token = token
        self.lease = lease
        self.alias = lease.alias
        self.key = StreamKey(broker, row.stream, row.partition)
        self.sent = sent_rows(self.alias, row.stream, row.partition)
        self.oldest: Anchor | None
        self.last: Anchor | None
        self._load_anchors()

    @property
    def acked_through(self) -> int:
        return self.row.acked_through

    def _unconfirmed(self, after: int) -> "QuerySet[OutboxEvent, tuple[int, str]]":
        return self.sent.filter(position__gt=after).values_list("position", "event_id")

    def _load_anchors(self) -> None:
        self.oldest, self.last = anchors_of(self.row) or (None, None)

    @property
    def anchors(self) -> list[Anchor]:
        return list({self.oldest, self.last}) if self.oldest and self.last else []

    def _leased(self) -> Q:
        return Q(holds_relay_lease(self.alias, self.lease.token))

    def _save(self, **values: object) -> None:
        if (
            not PartitionCursor.objects.using(self.alias)
            .filter(self._leased(), id=self.row.id)
            .update(**values)
        ):
            raise LeaseLost
        for name, value in values.items():
            setattr(self.row, name, value)

    def append(self, rows: Sequence[ReadyRow]) -> int:
        """Return how many were sent. It is fewer than all if earlier entries are gone."""
        chunks = [rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK)]
        with closing(self._append_ahead(chunks)) as firsts:
            for done, (chunk, first) in enumerate(zip(chunks, firsts, strict=True)):
                if first is None:
                    return done * CHUNK
                # If this fails the anchors are ahead of the outbox, and the relay starts afresh.
                ids = [row.id for row in chunk]
                if not mark_sent(self.alias, ids, self.row.partition, first, self.lease.token):
                    raise LeaseLost
        return len(rows)

    def _append_ahead(self, chunks: list[Sequence[ReadyRow]]) -> Generator[int | None, None, None]:
        """From a thread, so that Redis takes the next chunks while the database records one."""
        now = session_now(self.alias)
        if len(chunks) == 1:
            yield self._append(chunks[0], now)
            return
        go_on = True

        def append(chunk: Sequence[ReadyRow]) -> int | None:
            nonlocal go_on
            allowed, go_on = go_on, False  # No chunk may follow one that failed.
            first = self._append(chunk, now) if allowed else None
            go_on = first is not None
            return first

        with ThreadPoolExecutor(1) as helper:
            yield from helper.map(append, chunks)

    def _append(self, rows: Sequence[ReadyRow], now: int) -> int | None:
        # Positions only grow, even if the clock of a new primary is behind.
        last = self.last.position if self.last else 0
        after = max(self.acked_through, self.row.starts_after or 0, last, rows[-1].first_position)
        messages = [(row.as_sent(), origin_text(self.token, row.id)) for row in rows]
        first = self.key.append(messages, self.anchors, after, now)
        if first is not None:
            self.oldest = self.oldest or Anchor(first, rows[0].message.event_id)
            self.last = Anchor(first + len(rows) - 1, rows[-1].message.event_id)
        return first

    def inspect(self) -> KeyState | None:
        """The key's state, or None if it has lost entries of ours."""
        state = self.key.inspect(self.anchors)
        rolled_back = self.last is not None and to_position(state.last_id) < self.last.position
        return state if state.intact and not rolled_back else None

    def advance(self, state: KeyState, known_groups: set[str], *, redis_is_full: bool) -> None:
        if self.oldest is None or self.last is None:
            return
        acknowledged = state.acknowledged_by_all(known_groups)
        if acknowledged is None:
            # Nobody reads this stream, so its entries are owed only for the retention time.
            ages = (get_settings().keep_outbox, registry.options_of(self.row.stream).max_age)
            expired = position_at(clock.ago(min(age for age in ages if age is not None)))
            acknowledged = self.last.position if redis_is_full else expired
        through = min(acknowledged, self.last.position)
        if through < self.oldest.position:
            return
        self._save(acked_through=through)
        oldest = self._unconfirmed(through).first() if through < self.last.position else None
        self.oldest = oldest and Anchor(*oldest)
        if self.row.has_displaced and self.oldest is None and not self.resend_is_owed():
            self._save(has_displaced=False)

    def resend_is_owed(self) -> bool:
        return lost_rows(self.alias, self.row.stream).exists()

    def _unconfirmed_pages(self) -> Iterator[list[Anchor]]:
        rows = self.sent.filter(position__gt=self.acked_through)
        for page in paging.pages(rows, "position", "event_id"):
            yield [Anchor(position, event_id) for position, _, event_id in page]

    def mark_lost(self) -> Iterator[int]:
        """Queue the unconfirmed rows that Redis no longer has for resending.

        Yield the count for each page, so that other streams can be served in between.
        """
        for anchors in self._unconfirmed_pages():
            state = self.key.inspect()
            found = self.key.present(anchors) if state.length else [False] * len(anchors)
            lost = [a.position for a, present in zip(anchors, found, strict=True) if not present]
            # Any later entry may be one of ours, even if its append was never recorded.
            end = to_position(state.last_id) if state.length else 0
            if lost and lost[0] < end and not self.row.has_displaced:
                self._save(has_displaced=True)
            whole = len(lost) == len(anchors)
            rows = Q(position__range=(lost[0], lost[-1])) if whole else Q(position__in=lost)
            yield self._queue_for_resending(rows, end) if lost else 0
        self._load_anchors()

    def _queue_for_resending(self, rows: Q, end: int) -> int:
        still_displaced = Q(displaced=True, lost_position__lt=end)
        count = self.sent.filter(rows, self._leased()).update(
            # MySQL assigns from left to right, so `position` changes after it was read.
            lost_position=Case(When(still_displaced, then="lost_position"), default="position"),
            displaced=Case(When(still_displaced | Q(position__lt=end), then=True)),
            position=F("first_position"),
            state=State.LOST,
            partition=0,
        )
        if not count:
            raise LeaseLost
        return count

    def take_back(self) -> Iterator[int]:
        """Remove our unconfirmed entries from Redis, and queue them for resending."""
        for anchors in self._unconfirmed_pages():
            self.key.delete([to_entry_id(anchor.position) for anchor in anchors])
            yield self._queue_for_resending(
                Q(position__range=(anchors[0].position, anchors[-1].position)), 0
            )
        self._load_anchors()
