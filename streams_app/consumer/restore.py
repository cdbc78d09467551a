"""Take entries that someone removed from Redis out of a local outbox instead."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

from django.db import connections
from django.db.models import Q, QuerySet
from django.db.models.functions import Length

from streams_app.conf import get_settings
from streams_app.consumer.delivery import Delivery
from streams_app.core import chunks
from streams_app.core.declarations import Group
from streams_app.core.entries import Entry, to_entry_id, to_position
from streams_app.core.hashing import hash64, partition_of
from streams_app.db.aliases import outbox_aliases
from streams_app.db.errors import DATABASE_ERRORS
from streams_app.models import Lane, OutboxEvent
from streams_app.outbox.cursor import sent_rows

logger = logging.getLogger("streams_app")

State = OutboxEvent.State
_CHUNK = {"most_items": 100, "most_bytes": 8 * chunks.MIB}
WAIT_FOR_RELAY = 2.0


def delivery_of(
    group: Group, row: OutboxEvent, entry_id: str = "", partition: int | None = None
) -> Delivery:
    fields = row.to_message().to_fields(get_settings().source)
    entry_id = entry_id or to_entry_id(row.position)
    return Delivery(
        group, Entry(row.partition if partition is None else partition, entry_id, fields)
    )


def in_first_sent_order(rows: QuerySet[OutboxEvent]) -> Iterator[list[OutboxEvent]]:
    """Chunks of rows. Only their IDs are held in memory together."""
    sizes = rows.order_by("first_position", "id").values_list(
        "id", Length("data") + Length("previous")
    )
    for chunk in chunks.bounded(sizes, lambda row: row[1], **_CHUNK):
        found = OutboxEvent.objects.using(rows.db).in_bulk([row_id for row_id, _ in chunk])
        yield [found[row_id] for row_id, _ in chunk if row_id in found]


def _sent(cursor: Lane) -> QuerySet[OutboxEvent]:
    assert cursor._state.db is not None
    return sent_rows(cursor._state.db, cursor.stream, cursor.partition)


class Restorer:
    def __init__(self, group: Group, store: Callable[[Sequence[Delivery]], int]) -> None:
        self.group = group
        self.store = store
        self.stream = group.stream.name
        self._checked_head: dict[int, str] = {}
        self._restored_through: dict[tuple[str, int], int] = {}
        self._waiting_since: dict[int, float] = {}
        self._aliases: list[str] = []
        self._aliases_expire = 0.0
        self._writers: set[str] = set()

    def _cursors(self, partition: int) -> Iterator[Lane]:
        """An outbox that is down is an outage only if it is known to write this stream."""
        if time.monotonic() > self._aliases_expire:
            self._aliases, self._aliases_expire = outbox_aliases(), time.monotonic() + 60
        for alias in dict.fromkeys([*self._aliases, *self._writers]):
            try:
                cursor = (
                    Lane.objects.using(alias)
                    .filter(stream=self.stream, partition=partition)
                    .first()
                )
            except DATABASE_ERRORS:
                if alias in self._writers or alias == self.group.options.using:
                    raise
                connections[alias].close()
                self._aliases_expire = 0.0
            else:
                if cursor is not None:
                    self._writers.add(alias)
                    yield cursor

    def pending_entry(self, entry: Entry) -> Delivery:
        """Rebuild a pending entry that was deleted. Without an outbox row it is undecodable."""
        position = to_position(entry.id)
        # The relay may have noticed first, and moved the row on.
        moved = Q(lost_position=position) | Q(first_position=position)
        for cursor in self._cursors(entry.partition):
            in_place = _sent(cursor).filter(position=position)
            for row in in_place or self._unconfirmed(cursor).filter(moved):
                if partition_of(row.key, cursor.partitions) == entry.partition:
                    return delivery_of(self.group, row, entry.id, entry.partition)
        return Delivery(self.group, entry)

    def _unconfirmed(self, cursor: Lane) -> QuerySet[OutboxEvent]:
        unacked = Q(state=State.SENT, partition=cursor.partition, position__gt=cursor.mark)
        rows = OutboxEvent.objects.using(cursor._state.db).filter(stream=self.stream)
        return rows.filter(unacked | Q(state=State.LOST))

    def close_gap(self, partition: int, head: str, held: Sequence[Delivery]) -> bool:
        """Put what was cut from a partition's head in the key queues, ahead of what survived.

        The relay resends it too, but only behind them. Return False if it is too early to tell.
        """
        if not head or head == self._checked_head.get(partition):
            return True
        for cursor in self._cursors(partition):
            if not self._close_gap(cursor, to_position(head), held):
                return False
        self._checked_head[partition] = head
        self._waiting_since.pop(partition, None)
        return True

    def _close_gap(self, cursor: Lane, head: int, held: Sequence[Delivery]) -> bool:
        if head <= cursor.mark:
            return True
        since = self._waiting_since.setdefault(cursor.partition, time.monotonic())
        if time.monotonic() - since < WAIT_FOR_RELAY and self._relay_is_recording(cursor, held):
            return False
        cut = _sent(cursor).filter(position__gt=cursor.mark, position__lt=head).exists()
        # Read last: the relay sets the flag before it moves the rows that `cut` looks for.
        cursor.refresh_from_db(using=cursor._state.db, fields=["has_displaced"])
        if cut or cursor.has_displaced:
            self._restore(cursor, Q(displaced=True) | Q(state=State.SENT, position__lt=head))
        return True

    def _relay_is_recording(self, cursor: Lane, held: Sequence[Delivery]) -> bool:
        """Whether the outbox has yet to learn that entries in flight were sent."""
        messages = [delivery.message for delivery in held if delivery.message]
        rows = OutboxEvent.objects.using(cursor._state.db).filter(
            business_hash__in={hash64(message.business_id) for message in messages},
            event_id__in=[message.id for message in messages],
        )
        return any(state < State.SENT for state in rows.values_list("state", flat=True))

    def _restore(self, cursor: Lane, lost: Q) -> None:
        assert cursor._state.db is not None
        place = (cursor._state.db, cursor.partition)
        new = Q(first_position__gt=self._restored_through.get(place, 0))
        count = 0
        for rows in in_first_sent_order(self._unconfirmed(cursor).filter(lost, new)):
            own = [
                row for row in rows if partition_of(row.key, cursor.partitions) == cursor.partition
            ]
            deliveries = [delivery_of(self.group, row, partition=cursor.partition) for row in own]
            count += self.store(deliveries)
            if own:
                self._restored_through[place] = own[-1].first_position or 0
        if count:
            logger.warning("%s: restored %d trimmed events from the outbox", self.group, count)
