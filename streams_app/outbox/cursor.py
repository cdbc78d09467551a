"""The relay's hold on one Redis key: append to it, notice what it lost, and track its groups."""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from django.db.models import Case, F, Q, QuerySet, When

from streams_app.broker import Anchor, Broker, KeyState, StreamKey
from streams_app.conf import get_settings
from streams_app.core import clock
from streams_app.core.entries import position_at, to_position
from streams_app.db import catalog
from streams_app.db.leases import HeldLease
from streams_app.db.outbox import holds_relay_lease, mark_sent
from streams_app.models import Lane, OutboxEvent
from streams_app.outbox.ready import ReadyRow

State = OutboxEvent.State
CHUNK = 400
PROBE_SIZE = 1000
MOST_RANGES = 50


class LeaseLost(Exception):
    """Another relay has taken over this outbox."""


def sent_rows(alias: str, stream: str, partition: int) -> QuerySet[OutboxEvent]:
    rows = OutboxEvent.objects.using(alias).filter(stream=stream, partition=partition)
    return rows.filter(state=State.SENT).order_by("position")


def learn_groups(stream: str, key: StreamKey, state: KeyState) -> set[str]:
    """Record the groups that other services have created, and return all that are known."""
    known = catalog.known_groups(stream)
    if state.groups.keys() - known:
        # Look again, or a group that was retired since `state` was read would come back.
        seen = key.inspect().groups.keys() - known
        catalog.record_seen_groups(stream, seen)
        known |= seen
    return known


class PartitionCursor:
    """Every write is one statement behind the lease, so a frozen relay holds no database lock."""

    def __init__(self, row: Lane, broker: Broker, lease: HeldLease) -> None:
        self.row = row
        self.lease = lease
        self.alias = lease.alias
        self.key = StreamKey(broker, row.stream, row.partition)
        self.sent = sent_rows(self.alias, row.stream, row.partition)
        self._load_anchors()

    @property
    def acked_through(self) -> int:
        return self.row.mark

    def _unconfirmed(self, after: int) -> "QuerySet[OutboxEvent, tuple[int, str]]":
        return self.sent.filter(position__gt=after).values_list("position", "event_id")

    def _load_anchors(self) -> None:
        """Redis loses a head or a tail, so if these two entries are there, all between are."""
        rows = self._unconfirmed(self.acked_through)
        first = rows.first()
        last = first and rows.last()
        self.oldest = first and Anchor(*first)
        self.last = last and Anchor(*last)

    @property
    def anchors(self) -> list[Anchor]:
        return list({self.oldest, self.last}) if self.oldest and self.last else []

    def _leased(self) -> Q:
        return Q(holds_relay_lease(self.alias, self.lease.token))

    def _save(self, **values: object) -> None:
        if (
            not Lane.objects.using(self.alias)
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
        if len(chunks) == 1:
            yield self._append(chunks[0])
            return
        go_on = True

        def append(chunk: Sequence[ReadyRow]) -> int | None:
            nonlocal go_on
            allowed, go_on = go_on, False  # No chunk may follow one that failed.
            first = self._append(chunk) if allowed else None
            go_on = first is not None
            return first

        with ThreadPoolExecutor(1) as helper:
            yield from helper.map(append, chunks)

    def _append(self, rows: Sequence[ReadyRow]) -> int | None:
        # Positions only grow, even if the clock of a new primary is behind.
        after = max(
            self.acked_through, self.last.position if self.last else 0, rows[-1].first_position
        )
        first = self.key.append([row.message for row in rows], self.anchors, after)
        if first is not None:
            self.oldest = self.oldest or Anchor(first, rows[0].message.id)
            self.last = Anchor(first + len(rows) - 1, rows[-1].message.id)
        return first

    def inspect(self) -> KeyState | None:
        """The key's state, or None if it has lost entries of ours."""
        state = self.key.inspect(self.anchors)
        rolled_back = self.last is not None and to_position(state.last_id) < self.last.position
        return state if state.intact and not rolled_back else None

    def advance(self, state: KeyState, known_groups: set[str]) -> None:
        if self.oldest is None or self.last is None:
            return
        acknowledged = state.acknowledged_by_all(known_groups)
        if acknowledged is None:
            # Nobody reads this stream, so its entries are owed only for the retention time.
            acknowledged = position_at(clock.now() - int(get_settings().keep_outbox * clock.SECOND))
        through = min(acknowledged, self.last.position)
        if through < self.oldest.position:
            return
        self._save(mark=through)
        oldest = self._unconfirmed(through).first() if through < self.last.position else None
        self.oldest = oldest and Anchor(*oldest)
        if self.row.has_displaced and self.oldest is None and not self.resend_is_owed():
            self._save(has_displaced=False)

    def resend_is_owed(self) -> bool:
        outbox = OutboxEvent.objects.using(self.alias)
        return outbox.filter(state=State.LOST, stream=self.row.stream).exists()

    def _probe(self) -> Iterator[tuple[int, bool]]:
        after = self.acked_through
        while anchors := [Anchor(*row) for row in self._unconfirmed(after)[:PROBE_SIZE]]:
            yield from zip((a.position for a in anchors), self.key.present(anchors), strict=True)
            after = anchors[-1].position
            if not self.lease.renew():
                raise LeaseLost

    def mark_lost(self) -> int:
        """Queue the unconfirmed rows that Redis no longer has for resending, and count them."""
        ranges: list[list[int]] = []
        in_range = False
        for position, present in self._probe():
            if not present and (in_range or len(ranges) == MOST_RANGES):
                ranges[-1][1] = position
            elif not present:
                ranges.append([position, position])
            in_range = not present
        count = 0
        if ranges:
            # Any later entry may be one of ours, even if its append was never recorded.
            head = to_position(self.key.inspect().first_id or "0")
            if ranges[0][0] < head:
                self._save(has_displaced=True)
            within = Q(*(Q(position__range=span) for span in ranges), _connector=Q.OR)
            count = self.sent.filter(within, self._leased()).update(
                # MySQL assigns from left to right, so `position` changes after it was read.
                displaced=Case(When(position__lt=head, then=True), default="displaced"),
                lost_position=F("position"),
                position=F("first_position"),
                state=State.LOST,
                partition=0,
            )
        if not self.lease.renew():
            raise LeaseLost
        self._load_anchors()
        return count
