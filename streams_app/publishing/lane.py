"""The relay's hold on one Redis key: append to it, notice what it lost, and track its groups."""

from collections.abc import Iterator, Sequence

from django.db.models import Case, F, Q, QuerySet, When

from streams_app import clock
from streams_app.broker import Anchor, Broker, KeyState, StreamKey
from streams_app.conf import get_settings
from streams_app.entries import position_at, to_position
from streams_app.models import Lane, OutboxEvent
from streams_app.publishing.ready import ReadyRow
from streams_app.storage import directory, sql
from streams_app.storage.leases import HeldLease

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
    known = directory.known_groups(stream)
    if state.groups.keys() - known:
        # Look again, or a group that was retired since `state` was read would come back.
        seen = key.inspect().groups.keys() - known
        directory.record_seen_groups(stream, seen)
        known |= seen
    return known


class LaneWriter:
    """Every write is one statement behind the lease, so a frozen relay holds no database lock."""

    def __init__(self, lane: Lane, broker: Broker, lease: HeldLease) -> None:
        self.lane = lane
        self.lease = lease
        self.alias = lease.alias
        self.key = StreamKey(broker, lane.stream, lane.partition)
        self.sent = sent_rows(self.alias, lane.stream, lane.partition)
        self._load_anchors()

    def _unconfirmed(self, after: int) -> "QuerySet[OutboxEvent, tuple[int, str]]":
        return self.sent.filter(position__gt=after).values_list("position", "event_id")

    def _load_anchors(self) -> None:
        """Redis loses a head or a tail, so if these two entries are there, all between are."""
        rows = self._unconfirmed(self.lane.mark)
        first = rows.first()
        last = first and rows.last()
        self.oldest = first and Anchor(*first)
        self.last = last and Anchor(*last)

    @property
    def anchors(self) -> list[Anchor]:
        return list({self.oldest, self.last}) if self.oldest and self.last else []

    def _leased(self) -> Q:
        return Q(sql.holds_relay_lease(self.alias, self.lease.token))

    def _save(self, **values: object) -> None:
        if (
            not Lane.objects.using(self.alias)
            .filter(self._leased(), id=self.lane.id)
            .update(**values)
        ):
            raise LeaseLost
        for name, value in values.items():
            setattr(self.lane, name, value)

    def append(self, rows: Sequence[ReadyRow]) -> int:
        """Return how many were sent. It is fewer than all if earlier entries are gone."""
        chunks = [rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK)]
        firsts: list[int | None] = []

        def append_next() -> None:
            if len(firsts) < len(chunks):
                firsts.append(self._append(chunks[len(firsts)]))

        for done, chunk in enumerate(chunks):
            if len(firsts) == done:
                append_next()
            if (first := firsts[done]) is None:
                return done * CHUNK
            # Redis takes the next chunk while the database records this one. If the record
            # fails the anchors are ahead of the outbox, and the relay starts afresh.
            ids, token = [row.id for row in chunk], self.lease.token
            if not sql.mark_sent(self.alias, ids, self.lane.partition, first, token, append_next):
                raise LeaseLost
        return len(rows)

    def _append(self, rows: Sequence[ReadyRow]) -> int | None:
        # Positions only grow, even if the clock of a new primary is behind.
        after = max(self.lane.mark, self.last.position if self.last else 0, rows[-1].first_position)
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

    def advance_mark(self, state: KeyState) -> None:
        if self.oldest is None or self.last is None:
            return
        acknowledged = state.acknowledged_by_all(learn_groups(self.lane.stream, self.key, state))
        if acknowledged is None:
            # Nobody reads this stream, so its entries are owed only for the retention time.
            acknowledged = position_at(clock.now() - int(get_settings().keep_outbox * clock.SECOND))
        mark = min(acknowledged, self.last.position)
        if mark < self.oldest.position:
            return
        self._save(mark=mark)
        oldest = self._unconfirmed(mark).first() if mark < self.last.position else None
        self.oldest = oldest and Anchor(*oldest)
        if self.lane.has_displaced and self.oldest is None and not self.resend_is_owed():
            self._save(has_displaced=False)

    def resend_is_owed(self) -> bool:
        outbox = OutboxEvent.objects.using(self.alias)
        return outbox.filter(state=State.LOST, stream=self.lane.stream).exists()

    def _probe(self) -> Iterator[tuple[int, bool]]:
        after = self.lane.mark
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
