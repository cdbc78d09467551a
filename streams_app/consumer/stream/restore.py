"""Take entries that someone removed from Redis out of a local outbox instead."""

import heapq
import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import chain, groupby

from streams_app.broker import GroupReader
from streams_app.broker.groups import Removed
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.outboxes import CHUNK, Outboxes, delivery_of, load_rows
from streams_app.consumer.stored.owed import Verdict, judge
from streams_app.consumer.stream import gaps
from streams_app.consumer.stream.copies import pending_of_keys
from streams_app.consumer.stream.gaps import Missing
from streams_app.consumer.subscription import Subscription
from streams_app.core import chunks
from streams_app.core.declarations import Group
from streams_app.core.entries import Entry, to_entry_id, to_position
from streams_app.core.hashing import partition_of
from streams_app.models import OutboxEvent
from streams_app.outbox.cursor import sent_rows

logger = logging.getLogger("streams_app")

WAIT_FOR_RELAY = 2.0

Store = Callable[[Sequence[Delivery]], int]
"""Puts events in their key queues, and returns how many were new there."""


class Restorer:
    """The relay resends lost entries too, but only behind those that survived."""

    def __init__(self, group: Group, reader: GroupReader, outboxes: Outboxes, store: Store) -> None:
        self.group = group
        self.reader = reader
        self.outboxes = outboxes
        self.store = store
        self.forget()

    def forget(self) -> None:
        self._passed: dict[int, int] = {}
        self._missing: dict[int, tuple[Removed, list[Missing]]] = {}
        self._waiting_since: dict[int, float] = {}

    def _deliveries(self, partition: int, missing: Iterable[Missing]) -> Iterator[Delivery]:
        for alias, some in groupby(missing, lambda one: one.alias):
            cursor, token = self.outboxes.cursor(alias, partition), self.outboxes.tokens()[alias]
            places = {one.row_id: one.position for one in some}
            for row in chain.from_iterable(load_rows(alias, list(places))):
                is_here = row.state == row.State.SENT and row.partition == partition
                if is_here or (cursor and partition_of(row.key, cursor.partitions) == partition):
                    yield delivery_of(self.group, row, partition, places[row.id], token)

    def pending_entries(self, entries: Sequence[Entry]) -> list[Delivery]:
        """Rebuild one partition's deleted entries. One without an outbox row is undecodable."""
        partition, positions = entries[0].partition, {to_position(e.id) for e in entries}
        missing: list[Missing] = []
        for alias, cursor in self.outboxes.cursors(partition):
            in_place = sent_rows(alias, cursor.stream, partition).filter(position__in=positions)
            rows = list(in_place.values_list("position", "id"))
            if len(rows) < len(positions):  # The relay may have noticed first.
                moved = gaps.moved_rows(alias, cursor)
                rows += [(at, id_) for *both, id_ in moved for at in both if at in positions]
            missing += [Missing(position, 0, row_id, alias) for position, row_id in rows]
        found = {d.entry.id: d for d in self._deliveries(partition, missing)}
        return [found.get(entry.id) or Delivery(self.group, entry) for entry in entries]

    def catch_up(self, through: Callable[[int], int]) -> dict[int, int]:
        """Before anything is read. A key's earlier events may have been on another partition.

        Return how far that has brought the partitions that have nothing to read up to there.
        """
        parts, reached = [], {}
        for partition, key in self.reader.keys.items():
            after, cursors = through(partition), self.outboxes.cursors(partition)
            end = max((gaps.end_of_hidden(cursor, key, after) for _, cursor in cursors), default=0)
            if end > after:
                missing = self._find(partition, after, Removed(head=end + 1))
                parts.append(self._deliveries(partition, missing))
                if not key.entries("-", to_entry_id(end), count=1):
                    reached[partition] = end
        self._store_owed(heapq.merge(*parts, key=lambda d: d.first_position))
        return reached

    def close_gaps(self, held: Sequence[Delivery], removed: Removed, through: int) -> bool:
        """Put in the key queues what is missing before these entries of one partition.

        Everything up to `through` is known to be done. Return False if it is too early to tell.
        """
        partition, last = held[0].entry.partition, held[-1].position
        after = max(through, self._passed.get(partition, 0))
        if removed.through > after:
            if self._missing.get(partition, (None,))[0] != removed:
                if self._waits_for_relay(partition, held):
                    return False
                self._missing[partition] = (removed, self._find(partition, after, removed))
            missing = self._missing[partition][1]
            done, due = (
                bisect_right(missing, at, key=lambda m: m.position) for at in (after, last)
            )
            self._restore(held, missing[done:due])
            del missing[:due]
        self._passed[partition] = max(after, last)
        return True

    def _find(self, partition: int, after: int, removed: Removed) -> list[Missing]:
        key, tokens = self.reader.keys[partition], self.outboxes.tokens()
        cursors = self.outboxes.cursors(partition)
        found = (gaps.find(a, tokens[a], cursor, key, after, removed) for a, cursor in cursors)
        return sorted(chain.from_iterable(found))

    def _waits_for_relay(self, partition: int, held: Sequence[Delivery]) -> bool:
        """Briefly, while an outbox has yet to record that it has sent the entries in flight."""
        since = self._waiting_since.setdefault(partition, time.monotonic())
        origins = [origin for delivery in held if (origin := delivery.origin)]
        for token in {token for token, _ in origins if time.monotonic() - since < WAIT_FOR_RELAY}:
            ids = [row_id for own, row_id in origins if own == token]
            for alias in self.outboxes.aliases_of(token):
                states = OutboxEvent.objects.using(alias).filter(id__in=ids).values_list("state")
                if any(state < OutboxEvent.State.SENT for (state,) in states):
                    return True
        del self._waiting_since[partition]
        return False

    def _ahead_of(self, held: Sequence[Delivery], missing: Sequence[Missing]) -> Iterator[Delivery]:
        """The pending entries of their keys. Those may be running, and may be deleted as well."""
        keys = {delivery.key for delivery in self._deliveries(held[0].entry.partition, missing)}
        for page in pending_of_keys(self.reader, held, keys, missing[-1].position):
            deleted = [delivery.entry for delivery in page if not delivery.entry.fields]
            rebuilt = iter(self.pending_entries(deleted) if deleted else ())
            for found in page:
                delivery = found if found.entry.fields else next(rebuilt)
                delivery.holder = found.holder
                if delivery.entry.fields and delivery.key in keys:
                    yield delivery

    def _restore(self, held: Sequence[Delivery], missing: Sequence[Missing]) -> None:
        if missing:
            restored = self._deliveries(held[0].entry.partition, missing)
            ahead = self._ahead_of(held, missing)
            self._store_owed(heapq.merge(ahead, restored, key=lambda d: d.position), set(held))

    def _store_owed(self, in_order: Iterable[Delivery], own: Container[Delivery] = ()) -> None:
        count = 0
        for chunk in chunks.bounded(in_order, lambda delivery: delivery.size, **CHUNK):
            # Entries are also trimmed for being done, which is no news.
            verdicts = judge(chunk, Subscription(other_types=["*"]))
            count += self.store([d for d in chunk if verdicts[d] is Verdict.OWED or d in own])
        if count:
            text = "%s: entries were removed from Redis, so %d events will run from the database"
            logger.warning(text, self.group, count)
