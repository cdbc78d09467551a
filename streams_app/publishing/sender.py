"""Send one stream's outbox rows to its Redis keys."""

import logging
import time
from collections import defaultdict

from django.db.models import Q

from streams_app import signals
from streams_app.broker import Broker
from streams_app.declarations import registry
from streams_app.entries import to_position
from streams_app.hashing import partition_numbers, partition_of
from streams_app.models import Lane
from streams_app.outages import LONGEST_WAIT, Outage
from streams_app.publishing import ready
from streams_app.publishing.lane import LaneWriter, LeaseLost
from streams_app.publishing.ready import ReadyRow
from streams_app.storage import directory, sql, tallies
from streams_app.storage.leases import HeldLease

logger = logging.getLogger("streams_app")

REPEATED_LOSS_WITHIN = 15.0
SETTLED_LANE_CHECK = 4.0


class StreamSender:
    def __init__(self, stream: str, broker: Broker, lease: HeldLease) -> None:
        self.stream = stream
        self.broker = broker
        self.lease = lease
        self.outage = Outage(f"The relay for stream {stream}")
        self.resume_at = 0.0
        self._lane_rows = Lane.objects.using(lease.alias).filter(stream=stream)
        self._lost_at = -REPEATED_LOSS_WITHIN
        self._loss_pause = 0.0
        self._checked_settled_at = 0.0
        self._announced_change = False
        self._load_lanes()

    def _load_lanes(self) -> None:
        lanes = list(self._lane_rows.order_by("generation"))
        self.lanes = {lane.partition: LaneWriter(lane, self.broker, self.lease) for lane in lanes}
        self.generation = lanes[-1].generation if lanes else 0
        self.partitions = lanes[-1].partitions if self.generation else None

    def send_batch(self) -> tuple[bool, bool]:
        """Return whether anything was done, and whether to call again at once."""
        rows, more = ready.next_batch(self.lease.alias, self.stream, self.lease.token)
        if not rows:
            return False, False
        declared = registry.streams.get(self.stream)
        wanted = declared.partitions if declared else rows[-1].partitions
        # Resends go back to the keys they were lost from, before any change of layout.
        if wanted != self.partitions and not rows[0].first_position:
            changed = self._change_layout(wanted)
            return changed, changed
        by_partition: dict[int, list[ReadyRow]] = defaultdict(list)
        for row in rows:
            by_partition[partition_of(row.message.key, self.partitions or 1)].append(row)
        for partition, batch in by_partition.items():
            lane = self.lanes[partition]
            if sent := lane.append(batch):
                tallies.add(self.stream, "", "sent", sent)
                signals.events_sent.send_robust(self.stream, count=sent)
            if sent < len(batch):
                self._recover(lane)
                return True, True
        return True, more

    def watch(self, *, thorough: bool) -> bool:
        """Look for loss and advance the marks. Return whether anything was lost."""
        now = time.monotonic()
        if thorough or now - self._checked_settled_at > SETTLED_LANE_CHECK:
            thorough, self._checked_settled_at = True, now
        lost = False
        for lane in self.lanes.values():
            if lane.oldest or (thorough and lane.last):
                if state := lane.inspect():
                    lane.advance_mark(state)
                else:
                    self._recover(lane)
                    lost = True
        return lost

    def _recover(self, lane: LaneWriter) -> None:
        count = lane.mark_lost()
        now = time.monotonic()
        # Partitions that go missing in the same instant are one loss.
        if now - self._lost_at > REPEATED_LOSS_WITHIN:
            self._loss_pause = 0.0
        elif now - self._lost_at > 0.5 or len(self.lanes) == 1:
            self._loss_pause = min(self._loss_pause * 2 or 0.25, LONGEST_WAIT)
        self._lost_at, self.resume_at = now, now + self._loss_pause
        logger.warning(
            "Redis lost data from %s; resending %d events from the outbox", lane.key.name, count
        )
        tallies.add(self.stream, "", "loss")
        tallies.add(self.stream, "", "resent", count)
        signals.loss_detected.send_robust(self.stream, count=count)

    def _drained(self) -> bool:
        known = directory.known_groups(self.stream)
        for lane in self.lanes.values():
            state = lane.inspect()
            if lane.oldest or state is None:
                return False
            # A group that is newer than the mark may still be reading what lies below it.
            acknowledged = state.acknowledged_by_all(known | state.groups.keys())
            newest = min(lane.lane.mark, to_position(state.last_id))
            if state.length and acknowledged is not None and acknowledged < newest:
                return False
        # A later group would read old and new partitions side by side, and so out of order.
        for lane in self.lanes.values():
            lane.key.trim(lane.lane.mark, None, known)
        return True

    def _change_layout(self, partitions: int) -> bool:
        if self.partitions is not None and not self._drained():
            if not self._announced_change:
                self._announced_change = True
                logger.warning(
                    "Stream %s changes from %d to %d partitions once its groups have caught up; "
                    "new events wait in the outbox. If it has no group yet, start one with the "
                    "old count, or set the old count again",
                    *(self.stream, self.partitions, partitions),
                )
            return False
        directory.record_stream(registry.options_of(self.stream), partitions)
        numbers = partition_numbers(partitions)
        new = [Lane(stream=self.stream, partition=n, partitions=partitions) for n in numbers]
        with sql.guarded_transaction(self.lease.alias):
            self._lane_rows.bulk_create(new, ignore_conflicts=True)
        leased = Q(sql.holds_relay_lease(self.lease.alias, self.lease.token))
        chosen = self._lane_rows.filter(leased, partition__in=numbers)
        if not chosen.update(partitions=partitions, generation=self.generation + 1):
            raise LeaseLost
        if self.partitions is not None:
            logger.info("Stream %s now has %d partitions", self.stream, partitions)
        self._announced_change = False
        self._load_lanes()
        return True
