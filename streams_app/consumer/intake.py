"""One consumer's side of Redis: wait for entries, read them, and tell which are free to run."""

import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile

from streams_app.broker import GroupReader
from streams_app.broker.groups import PER_BLOCKING_READ
from streams_app.conf import get_settings
from streams_app.consumer.checkpoints import Checkpoints
from streams_app.consumer.copies import pending_of_keys
from streams_app.consumer.delivery import Delivery, Run
from streams_app.consumer.held import LONGEST_ROUND
from streams_app.consumer.in_flight import MOST_ENTRIES, InFlight, by_partition
from streams_app.consumer.ordering import Pending, PendingAhead
from streams_app.consumer.outboxes import Outboxes
from streams_app.consumer.outcome import Outcome
from streams_app.consumer.pacing import MOST_PER_ROUND, STRETCH_WHEN_ALONE, BusyKeys, RoundSize
from streams_app.consumer.restore import Restorer, Store
from streams_app.consumer.source import Source
from streams_app.core.declarations import Group
from streams_app.core.entries import Entry
from streams_app.errors import GroupChanged

STALL_WAITS = (0.002, 0.2)
REDIS_TICK = 0.1
"""Redis may end a blocking read this much too late."""
DECODE_ALONE_FROM, UNDECODABLE_FROM = 3, 6
"""Deliveries. A decoder may kill its process, and an entry cannot be stored without its key."""
SPILL_AFTER = 1.0
"""Seconds to wait for one entry that is pending elsewhere, with no room to read on."""


class Intake(Source):
    def __init__(
        self,
        group: Group,
        reader: GroupReader,
        outboxes: Outboxes,
        store: Store,
        stopping: threading.Event,
    ) -> None:
        self.group = group
        self.reader = reader
        self.store = store
        self.stopping = stopping
        self.checkpoints = Checkpoints(group, reader, outboxes)
        self.in_flight = InFlight(reader, self.checkpoints)
        self.size = RoundSize(group)
        self.busy = BusyKeys()
        self.busy_keys = self.busy.keys if group.options.ordered else ()
        self.claim_is_due = True
        self.has_stored = False
        self._pending_ahead = PendingAhead(reader)
        self._restorer = Restorer(group, reader, outboxes, store)
        self._blockers: dict[int, tuple[Pending, float]] = {}
        self._caught_up = self._just_waited = self._stalled = self._took_some = False
        self._stall_wait = 0.0

    def wait(self, seconds: float, *, exactly: bool = False) -> None:
        """Unless there is work, wait up to that long for some. This needs no database."""
        if self._stalled and not self._took_some:
            shortest, longest = STALL_WAITS
            self._stall_wait = min(max(self._stall_wait * 1.5, shortest), longest)
            self.stopping.wait(min(self._stall_wait, seconds))
        elif not self._caught_up or self.in_flight or self.claim_is_due or seconds <= 0:
            return
        elif exactly and seconds <= REDIS_TICK:
            self.stopping.wait(seconds)
        else:
            seconds -= REDIS_TICK * exactly
            count = min(self.size.count, PER_BLOCKING_READ)
            few = self._add(self.reader.wait(count, seconds)) < count
            self._caught_up = self._just_waited = few and len(self.reader.keys) == 1
            if few:
                self.busy.clear()

    def wait_in_burst(self, seconds: float) -> None:
        """Redis cannot time a short block, and a burst should end as soon as it is idle."""
        self.claim_is_due = True
        if not self._took_some and (self._stalled or not self.in_flight):
            self.stopping.wait(seconds)

    def _add(self, entries: Iterable[Entry]) -> int:
        self.in_flight.add(deliveries := Delivery.all_of(self.group, entries))
        return len(deliveries)

    def read(self) -> None:
        """Take over idle entries, or else read new ones."""
        self.in_flight.begin_round()
        held, just_waited, self._just_waited = len(self.in_flight), self._just_waited, False
        self._took_some = self.claim_is_due and self._claim()
        if self._took_some or just_waited:
            return
        # Behind entries that must wait, look ever further for one that need not.
        wanted = min(held, MOST_ENTRIES - held) if self._stalled else 0
        wanted = max(wanted, self.size.count - (0 if self._stalled else held))
        if wanted > 0 and not self.in_flight.is_full():
            self._took_some = bool(self._add(self.reader.read(wanted)))
            self._caught_up = not self._took_some and not held
            if self._caught_up:
                self.busy.clear()

    def _claim(self) -> bool:
        taken, self.claim_is_due = 0, False
        held = by_partition(self.in_flight.deliveries())
        full = self.in_flight.is_full()
        for partition in self.reader.keys:
            if full and partition not in held:
                continue
            # With no room, take only what the entries in flight may be waiting for.
            through = held[partition][0].entry.id if full else "+"
            count = max(self.size.count, min(len(self.in_flight), MOST_PER_ROUND) * self._stalled)
            if found := self.reader.claim(partition, get_settings().claim_after, count, through):
                taken += self.in_flight.add_claimed(self._claimed(found))
                full = self.in_flight.is_full()
        self.claim_is_due = bool(taken)
        return bool(taken)

    def _claimed(self, found: Sequence[tuple[Entry, int]]) -> list[Delivery]:
        if self.group.stream.decoder and any(times >= DECODE_ALONE_FROM for _, times in found):
            others = [entry.id for entry, _ in found[1:]]
            self.reader.release(found[0][0].partition, others)
            found = found[:1]
        claimed = [
            Delivery(self.group, entry, decodes=times < UNDECODABLE_FROM, upgrades=times == 1)
            for entry, times in found
            if entry.fields
        ]
        if deleted := [entry for entry, _ in found if not entry.fields]:
            claimed += self._restorer.pending_entries(deleted)
            self._pending_ahead.forget()  # It may remember them from before they were deleted.
        again = {entry.id for entry, deliveries in found if deliveries > 1}
        for delivery in claimed:
            delivery.redelivered = delivery.entry.id in again
        return claimed

    def in_order(self) -> list[Delivery]:
        """Those in flight that are still ours and have no earlier entry of their key elsewhere."""
        ready: list[Delivery] = []
        blockers, parts = {}, by_partition(self.in_flight.deliveries())
        summaries = {partition: self.reader.summary(partition) for partition in parts}
        if summaries:
            self.checkpoints.verify(summaries)
            is_alone = all(summary.own == summary.pending for summary in summaries.values())
            self.in_flight.stretch = STRETCH_WHEN_ALONE if is_alone else 1
        for partition, held in parts.items():
            if (enough := self.size.count - len(ready)) <= 0:
                break
            summary, count = summaries[partition], len(self.in_flight)
            through = self.checkpoints.through(partition)
            closed = self._restorer.close_gaps(held, summary.removed, through)
            if not closed or len(self.in_flight) != count:  # Some were stored, so look again.
                continue
            order = self._pending_ahead.order(held, summary, enough)
            self.in_flight.drop(order.lost)
            self.claim_is_due |= order.waits_for_released
            ready += order.ready
            if order.blocker:
                blockers[partition] = self._since(partition, order.blocker)
        self._blockers, self._stalled = blockers, bool(self.in_flight) and not ready
        if self._stalled and self.in_flight.is_full():
            self._make_room()
        if not self._stalled:
            self._stall_wait = 0.0
        return ready

    def _since(self, partition: int, blocker: Pending) -> tuple[Pending, float]:
        known = self._blockers.get(partition)
        return known if known and known[0] == blocker else (blocker, time.monotonic())

    def _make_room(self) -> None:
        self._stall_wait = max(self._stall_wait, STALL_WAITS[1] / 4)
        self.busy.note_full(self.in_flight.deliveries())
        for partition, held in by_partition(self.in_flight.deliveries()).items():
            blocker, since = self._blockers.get(partition, (None, 0.0))
            if blocker and blocker.key is not None and time.monotonic() - since > SPILL_AFTER:
                self._spill_behind_others(held)
        self._stalled = self.in_flight.is_full()

    def _spill_behind_others(self, held: list[Delivery]) -> None:
        """Store these behind copies of the entries that they wait for."""
        keys = {delivery.key for delivery in held}
        for page in pending_of_keys(self.reader, held, keys, held[-1].position):
            # A deleted entry might have had any key, so nothing may pass it.
            self.store(known := list(takewhile(lambda d: d.entry.fields, page)))
            if len(known) < len(page):
                return

    def start(self, run: Run) -> bool:
        return self.in_flight.start(run)

    def checkpoint_is_due(self) -> bool:
        return self.in_flight.checkpoint_is_due()

    def checkpoint(self) -> None:
        self.in_flight.checkpoint(self.reader)

    def done(self, outcome: Outcome) -> None:
        self.size.completed += self.in_flight.finish(outcome.deliveries)
        if outcome.duration:
            self.busy.note_run(outcome.deliveries, outcome.duration, time.monotonic())
        else:
            self.has_stored |= outcome.holds_key

    def end_round(self) -> None:
        seconds = self.in_flight.leave_round()
        self.checkpoint()
        if self.size.completed and seconds > LONGEST_ROUND:
            self.release_held()
        self.size.adjust(seconds, self.in_flight.stretch)

    def release_held(self) -> None:
        self.claim_is_due |= bool(self.in_flight)
        self.in_flight.release(self.reader, self.in_flight.deliveries())
        self._stalled = False

    def start_afresh(self) -> None:
        """After an error nothing in flight can be trusted, and a read may have gone unseen.

        What was finished and not acknowledged comes again too, in case the database has lost it.
        """
        self.in_flight.leave_round()
        self.in_flight.discard()
        for memory in (self._pending_ahead, self._restorer, self.checkpoints, self.reader):
            memory.forget()
        self.claim_is_due, self._stalled, self._just_waited = True, False, False
        with suppress(GroupChanged):
            self.in_flight.acknowledge(self.reader)
        for partition in self.reader.keys:
            self.reader.release_all(partition, started=False)
