"""Take entries that someone removed from Redis out of a local outbox instead."""

import logging
import time
from collections.abc import Iterator, Sequence
from itertools import islice

from django.db import connections
from django.db.models import Q, QuerySet

from streams_app.conf import get_settings
from streams_app.consuming.delivery import Delivery
from streams_app.consuming.dispatcher import Dispatcher
from streams_app.declarations import Group
from streams_app.entries import Entry, to_entry_id, to_position
from streams_app.hashing import hash64, partition_of
from streams_app.models import Lane, OutboxEvent
from streams_app.publishing.lane import sent_rows
from streams_app.storage.databases import DATABASE_ERRORS, outbox_aliases

logger = logging.getLogger("streams_app")

State = OutboxEvent.State
CHUNK = 100
WAIT_FOR_RELAY = 2.0


class NothingToAcknowledge:
    """Progress for events that did not come from Redis."""

    def begin(self, deliveries: Sequence[Delivery]) -> bool:
        return True

    def settle(self, deliveries: Sequence[Delivery]) -> None:
        pass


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
    ids = iter(rows.order_by("first_position", "id").values_list("id", flat=True))
    while chunk := list(islice(ids, CHUNK)):
        found = OutboxEvent.objects.using(rows.db).in_bulk(chunk)
        yield [found[row_id] for row_id in chunk if row_id in found]


def _sent(lane: Lane) -> QuerySet[OutboxEvent]:
    assert lane._state.db is not None
    return sent_rows(lane._state.db, lane.stream, lane.partition)


class Restorer:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.group = dispatcher.group
        self.stream = self.group.stream.name
        self._checked_head: dict[int, str | None] = {}
        self._restored_through: dict[tuple[str, int], int] = {}
        self._waiting_since: dict[int, float] = {}
        self._aliases: list[str] = []
        self._aliases_expire = 0.0
        self._writers: set[str] = set()

    def _lanes(self, partition: int) -> Iterator[Lane]:
        """An outbox that is down is an outage only if it is known to write this stream."""
        if time.monotonic() > self._aliases_expire:
            self._aliases, self._aliases_expire = outbox_aliases(), time.monotonic() + 60
        for alias in dict.fromkeys([*self._aliases, *self._writers]):
            try:
                lane = (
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
                if lane is not None:
                    self._writers.add(alias)
                    yield lane

    def pending_entry(self, entry: Entry) -> Delivery:
        """Rebuild a pending entry that was deleted. Without an outbox row it is undecodable."""
        position = to_position(entry.id)
        # The relay may have noticed first, and moved the row on.
        moved = Q(lost_position=position) | Q(first_position=position)
        for lane in self._lanes(entry.partition):
            in_place = _sent(lane).filter(position=position)
            for row in in_place or self._unconfirmed(lane).filter(moved):
                if partition_of(row.key, lane.partitions) == entry.partition:
                    return delivery_of(self.group, row, entry.id, entry.partition)
        return Delivery(self.group, entry)

    def _unconfirmed(self, lane: Lane) -> QuerySet[OutboxEvent]:
        above_mark = Q(state=State.SENT, partition=lane.partition, position__gt=lane.mark)
        rows = OutboxEvent.objects.using(lane._state.db).filter(stream=self.stream)
        return rows.filter(above_mark | Q(state=State.LOST))

    def close_gap(self, partition: int, head: str | None, held: Sequence[Delivery]) -> bool:
        """Put what was cut from the head of a key in line, ahead of the entries that survived.

        The relay resends it too, but only behind them. Return False if it is too early to tell.
        """
        if head is None or head == self._checked_head.get(partition):
            return True
        for lane in self._lanes(partition):
            if not self._close_gap(lane, to_position(head), held):
                return False
        self._checked_head[partition] = head
        self._waiting_since.pop(partition, None)
        return True

    def _close_gap(self, lane: Lane, head: int, held: Sequence[Delivery]) -> bool:
        if head <= lane.mark:
            return True
        since = self._waiting_since.setdefault(lane.partition, time.monotonic())
        if time.monotonic() - since < WAIT_FOR_RELAY and self._relay_is_recording(lane, held):
            return False
        cut = _sent(lane).filter(position__gt=lane.mark, position__lt=head).exists()
        # Read last: the relay sets the flag before it moves the rows that `cut` looks for.
        lane.refresh_from_db(fields=["has_displaced"])
        if cut or lane.has_displaced:
            self._restore(lane, Q(displaced=True) | Q(state=State.SENT, position__lt=head))
        return True

    def _relay_is_recording(self, lane: Lane, held: Sequence[Delivery]) -> bool:
        """Whether the outbox has yet to learn that entries in hand were sent."""
        messages = [delivery.message for delivery in held if delivery.message]
        rows = OutboxEvent.objects.using(lane._state.db).filter(
            business_hash__in={hash64(message.business_id) for message in messages},
            event_id__in=[message.id for message in messages],
        )
        return any(state < State.SENT for state in rows.values_list("state", flat=True))

    def _restore(self, lane: Lane, lost: Q) -> None:
        assert lane._state.db is not None
        cursor = (lane._state.db, lane.partition)
        new = Q(first_position__gt=self._restored_through.get(cursor, 0))
        progress, before = NothingToAcknowledge(), self.dispatcher.queued
        for rows in in_first_sent_order(self._unconfirmed(lane).filter(lost, new)):
            own = [row for row in rows if partition_of(row.key, lane.partitions) == lane.partition]
            deliveries = [delivery_of(self.group, row, partition=lane.partition) for row in own]
            self.dispatcher.enqueue(self.dispatcher.sift(deliveries, progress), progress)
            if own:
                self._restored_through[cursor] = own[-1].first_position or 0
        if count := self.dispatcher.queued - before:
            logger.warning("%s: restored %d trimmed events from the outbox", self.group, count)
