"""Send one stream's outbox rows to its Redis keys."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from django.db.models import Q

from streams_app import signals
from streams_app.broker import Broker, StreamKey
from streams_app.core.declarations import registry
from streams_app.core.entries import to_position
from streams_app.core.hashing import partition_numbers, partition_of
from streams_app.core.outages import LONGEST_WAIT, Outage
from streams_app.db import catalog, counters, identity
from streams_app.db.leases import HeldLease
from streams_app.db.outbox import holds_relay_lease
from streams_app.db.transactions import guarded_transaction
from streams_app.errors import BrokerFull
from streams_app.models import PartitionCursor
from streams_app.outbox import ready
from streams_app.outbox.cursor import LeaseLost, PartitionWriter
from streams_app.outbox.progress import Progress, learn_groups
from streams_app.outbox.ready import ReadyRow

logger = logging.getLogger("streams_app")

REPEATED_LOSS_WITHIN = 15.0
SETTLED_CHECK_EVERY = 4.0

AtHome = Callable[[], AbstractContextManager[object]]
"""Lends the connection for the catalog, which the relay of another alias does not keep."""


class StreamSender:
    def __init__(self, stream: str, broker: Broker, lease: HeldLease, at_home: AtHome) -> None:
        self.stream = stream
        self.at_home = at_home
        self.broker = broker
        self.lease = lease
        self.outage = Outage(f"The relay for stream {stream}")
        self.resume_at = 0.0
        self._rows = PartitionCursor.objects.using(lease.alias).filter(stream=stream)
        self._lost_at = -REPEATED_LOSS_WITHIN
        self._loss_pause = 0.0
        self._checked_settled_at = 0.0
        self._announced_change = False
        self._steps: Iterator[object] | None = None
        """A long job that comes before any sending, one step in each of the relay's turns."""
        self._loaded = False
        self._most_rows = ready.BATCH

    @property
    def is_busy(self) -> bool:
        return self._steps is not None

    def forget(self) -> None:
        """After an error a write may or may not have happened."""
        self._steps, self._loaded = None, False

    def _load_cursors(self) -> None:
        rows, token = list(self._rows.order_by("generation")), identity.token_of(self.lease.alias)
        self.cursors = {
            r.partition: PartitionWriter(r, self.broker, self.lease, token) for r in rows
        }
        self.generation = rows[-1].generation if rows else 0
        self.partitions = rows[-1].partitions if self.generation else None
        self._loaded = True

    def send_batch(self) -> tuple[bool, bool]:
        """Return whether anything was done, and whether to call again at once."""
        if not self._loaded:
            self._load_cursors()
        if self._steps is not None:
            if next(self._steps, None) is None:
                self._steps = None
            return True, True
        rows, more = ready.next_batch(self.lease.alias, self.stream, self.lease.token)
        if not rows:
            return False, False
        declared = registry.streams.get(self.stream)
        wanted = declared.partitions if declared else rows[-1].partitions
        # Resends go back to the keys they were lost from, before any change of layout.
        if wanted != self.partitions and not rows[0].first_position:
            changed = self._change_layout(wanted)
            return changed, changed
        more, rows = more or len(rows) > self._most_rows, rows[: self._most_rows]
        try:
            complete = self._send(rows)
        except BrokerFull:
            # The command itself counts towards Redis's memory, so a smaller one may still fit.
            if len(rows) == 1:
                raise
            self._most_rows = max(len(rows) // 8, 1)
            return True, True
        self._most_rows = min(self._most_rows * 2, ready.BATCH)
        return True, more or not complete

    def _send(self, rows: list[ReadyRow]) -> bool:
        by_partition: dict[int, list[ReadyRow]] = defaultdict(list)
        for row in rows:
            by_partition[partition_of(row.message.key, self.partitions or 1)].append(row)
        for partition, batch in by_partition.items():
            cursor = self.cursors[partition]
            if sent := cursor.append(batch):
                counters.add(self.stream, "", "sent", sent)
                signals.events_sent.send_robust(self.stream, count=sent)
            if sent < len(batch):
                self._steps = self._recover([cursor])
                return False
        return True

    def watch(self, *, thorough: bool, redis_is_full: bool) -> None:
        """Look for loss and advance the cursors."""
        if not self._loaded:
            self._load_cursors()
        if self.is_busy:
            return
        now = time.monotonic()
        if thorough or now - self._checked_settled_at > SETTLED_CHECK_EVERY:
            thorough, self._checked_settled_at = True, now
        watched = [c for c in self.cursors.values() if c.oldest or (thorough and c.last)]
        states = {cursor: cursor.inspect() for cursor in watched}
        if damaged := [cursor for cursor, state in states.items() if state is None]:
            self._steps = self._recover(damaged)
        if moving := {cursor: state for cursor, state in states.items() if state and cursor.oldest}:
            with self.at_home():
                known = learn_groups(self.stream, {c.key: state for c, state in moving.items()})
            # Only groups on this database go back in time together with the cursor.
            here = [
                g for g in registry.groups_of(self.stream) if g.options.using == self.lease.alias
            ]
            progress = Progress(here, [cursor.row.partition for cursor in moving])
            for cursor, state in moving.items():
                true_state = progress.corrected(cursor.row.partition, state)
                cursor.advance(true_state, known, redis_is_full=redis_is_full)

    def _recover(self, cursors: list[PartitionWriter]) -> Iterator[int]:
        for cursor in cursors:
            count, was_settled = 0, cursor.oldest is None
            for marked in cursor.mark_lost():
                count += marked
                yield count
            if count or was_settled:  # Otherwise the entry was erased, with its row.
                self._report_loss(cursor, count)

    def _report_loss(self, cursor: PartitionWriter, count: int) -> None:
        now = time.monotonic()
        # Partitions that go missing in the same instant are one loss.
        if now - self._lost_at > REPEATED_LOSS_WITHIN:
            self._loss_pause = 0.0
        elif now - self._lost_at > 0.5 or len(self.cursors) == 1:
            self._loss_pause = min(self._loss_pause * 2 or 0.25, LONGEST_WAIT)
        self._lost_at, self.resume_at = now, now + self._loss_pause
        logger.warning(
            "Redis lost data from %s; resending %d events from the outbox", cursor.key.name, count
        )
        counters.add(self.stream, "", "loss")
        counters.add(self.stream, "", "resent", count)
        signals.loss_detected.send_robust(self.stream, count=count)

    def _groups(self) -> set[str]:
        with self.at_home():
            known = catalog.known_groups(self.stream)
        return known.union(*(cursor.key.inspect().groups for cursor in self.cursors.values()))

    def _drained(self, groups: set[str]) -> bool:
        for cursor in self.cursors.values():
            state = cursor.inspect()
            if cursor.oldest or state is None:
                return False
            # A group that is newer than the cursor may still be reading what lies below it.
            acknowledged = state.acknowledged_by_all(groups)
            newest = min(cursor.acked_through, to_position(state.last_id))
            if state.length and acknowledged is not None and acknowledged < newest:
                return False
        # A later group would read old and new partitions side by side, and so out of order.
        for cursor in self.cursors.values():
            cursor.key.trim(cursor.acked_through, None, groups)
        return True

    def _move_unread(self, partitions: int) -> Iterator[int]:
        """With no group to drain the old partitions, their events are sent again to the new."""
        for cursor in list(self.cursors.values()):
            yield from cursor.take_back()
        self._change_layout(partitions)

    def _highest_position(self, new: list[int]) -> int:
        """So that positions rise across a change of layout, whatever each node's clock says."""
        states = [StreamKey(self.broker, self.stream, n).inspect() for n in {*new, *self.cursors}]
        marks = [cursor.acked_through for cursor in self.cursors.values()]
        return max([*marks, *(to_position(state.last_id) for state in states)])

    def _change_layout(self, partitions: int) -> bool:
        groups = self._groups()
        if not groups and any(cursor.oldest for cursor in self.cursors.values()):
            self._steps = self._move_unread(partitions)
            return True
        if self.partitions is not None and not self._drained(groups):
            if not self._announced_change:
                self._announced_change = True
                logger.warning(
                    "Stream %s changes from %d to %d partitions once its groups have caught up; "
                    "new events wait in the outbox",
                    *(self.stream, self.partitions, partitions),
                )
            return False
        with self.at_home():
            catalog.record_stream(registry.options_of(self.stream), partitions)
        numbers = partition_numbers(partitions)
        new = [
            PartitionCursor(stream=self.stream, partition=n, partitions=partitions) for n in numbers
        ]
        with guarded_transaction(self.lease.alias):
            self._rows.bulk_create(new, ignore_conflicts=True)
        leased = Q(holds_relay_lease(self.lease.alias, self.lease.token))
        chosen = self._rows.filter(leased, partition__in=numbers)
        layout = {"partitions": partitions, "generation": self.generation + 1}
        if not chosen.update(**layout, starts_after=self._highest_position(numbers)):
            raise LeaseLost
        if self.partitions is not None:
            logger.info("Stream %s now has %d partitions", self.stream, partitions)
        self._announced_change = False
        self._load_cursors()
        return True
