"""One consumer's side of Redis: read entries, and tell which are free to run."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from streams_app.broker import GroupReader
from streams_app.broker.groups import BYTES_PER_READ
from streams_app.conf import get_settings
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.outboxes import Outboxes
from streams_app.consumer.outcome import Outcome
from streams_app.consumer.pacing import FLUSH_EVERY, STRETCH_WHEN_ALONE, BusyKeys, Pace
from streams_app.consumer.source import Demand, Source
from streams_app.consumer.stream import in_flight
from streams_app.consumer.stream.aside import GLANCE, Aside
from streams_app.consumer.stream.checkpoints import Checkpoints
from streams_app.consumer.stream.copies import pending_of_keys
from streams_app.consumer.stream.in_flight import InFlight, by_partition
from streams_app.consumer.stream.ordering import PendingAhead
from streams_app.consumer.stream.restore import Restorer, Store
from streams_app.core import chunks
from streams_app.core.declarations import Group
from streams_app.core.entries import Entry

STALL_WAITS = (0.002, 0.2)
DECODE_ALONE_FROM, UNDECODABLE_FROM = 3, 6
"""Deliveries. A decoder may kill its process, and an entry cannot be stored without its key."""
COPY_AFTER = 1.0
"""Seconds to wait for one pending entry, with no room to read on."""


class _Blockage(NamedTuple):
    """The first entry that waits while there is no room."""

    entry: Delivery | None = None
    since: float = 0.0
    rivals_passed: int = 0


class Intake(Source):
    def __init__(
        self,
        group: Group,
        reader: GroupReader,
        outboxes: Outboxes,
        pace: Pace,
        store: Store,
        is_worth_storing: Callable[[], bool],
    ) -> None:
        self.group = group
        self.reader = reader
        self.pace = pace
        self.store = store
        self.is_worth_storing = is_worth_storing
        self.checkpoints = Checkpoints(group, reader, outboxes)
        self.in_flight = InFlight(reader, self.checkpoints)
        self.busy = BusyKeys(pace.concurrency)
        self.busy_keys = self.busy.keys if group.options.ordered else ()
        self.aside = Aside()
        self.may_have_new = True
        """Another thread sets this too, when it sees the stream grow."""
        self.claim_is_due = True
        self.flush_at = 0.0
        self._ahead: dict[int, PendingAhead] = {}
        self._restorer = Restorer(group, reader, outboxes, store)
        self._stalled: set[Delivery] = set()
        self._stall_wait = 0.0
        self._blockage = _Blockage()
        self._checkpoint = 0
        """It rises whenever any consumer acknowledges entries."""

    @property
    def is_behind(self) -> bool:
        can_read = (self.may_have_new or self.claim_is_due) and not self.in_flight.is_full()
        can_read = can_read and not self.aside.is_in_force()
        return can_read or not self._stalled.issuperset(self._free())

    def _free(self) -> list[Delivery]:
        """Those that wait for no entry of this consumer's own."""
        flight = self.in_flight
        if not (flight.waiting and flight.taken and self.group.options.ordered):
            return list(flight.waiting)
        in_use = {delivery.key for delivery in flight.taken} - {b""}
        return [delivery for delivery in flight.waiting if delivery.key not in in_use]

    def take(self, demand: Demand) -> list[Delivery]:
        if self.aside.is_in_force():
            return []
        self._release(self.in_flight.unusable())
        wanted = demand.events - len(set(self._free()) - self._stalled)
        wanted = min(wanted, GLANCE) if self.aside.keys else wanted
        if not (self.claim_is_due and self._claim(max(wanted, 1))):
            self._read(wanted)
        # What an earlier read has left must not make a batch larger than one read would.
        limits = {"most_items": demand.events, "most_bytes": BYTES_PER_READ}
        ready = next(chunks.bounded(self._in_order(), lambda one: one.size, **limits), [])
        self.in_flight.take(ready)
        held_up = () if ready else self.in_flight.waiting
        if self.aside.keys and self.aside.goes_on(held_up, self._checkpoint):
            self._step_aside()
        elif not ready and self.in_flight.is_full():
            self._make_room()
        return ready

    def _read(self, wanted: int) -> None:
        wanted = min(wanted, in_flight.MOST_ENTRIES - len(self.in_flight.waiting))
        if self.may_have_new and wanted > 0 and not self.in_flight.is_full():
            self.may_have_new = False  # First, or news that comes meanwhile would be lost.
            self.in_flight.add(Delivery.all_of(self.group, self.reader.read(wanted)))
            if not self.reader.ran_dry:
                self.may_have_new = True
            elif not self.in_flight.waiting:
                self.busy.clear()

    def _claim(self, count: int) -> bool:
        """Take over idle entries."""
        flight, taken = self.in_flight, 0
        waiting, full = by_partition(flight.waiting), flight.is_full()
        for partition in self.reader.keys:
            if full and partition not in waiting:
                continue
            # With no room, take only what the entries in flight may be waiting for.
            through = waiting[partition][0].entry.id if full else "+"
            most = max(count, len(self._stalled))
            if found := self.reader.claim(partition, get_settings().claim_after, most, through):
                taken += flight.add_claimed(self._claimed(found))
                full = flight.is_full()
        self.claim_is_due = bool(taken)
        return bool(taken)

    def _claimed(self, found: Sequence[tuple[Entry, int]]) -> list[Delivery]:
        partition = found[0][0].partition
        if self.group.stream.decoder and any(times >= DECODE_ALONE_FROM for _, times in found):
            self.reader.release(partition, [entry.id for entry, _ in found[1:]])
            found = found[:1]
        claimed = [
            Delivery(self.group, entry, decodes=times < UNDECODABLE_FROM, upgrades=times == 1)
            for entry, times in found
            if entry.fields
        ]
        if deleted := [entry for entry, _ in found if not entry.fields]:
            claimed += self._restorer.pending_entries(deleted)
            self._ahead.pop(partition, None)  # It may remember them from before they were deleted.
        again = {entry.id for entry, deliveries in found if deliveries > 1}
        for delivery in claimed:
            delivery.redelivered = delivery.entry.id in again
        return claimed

    def _in_order(self) -> list[Delivery]:
        """Those that are still ours and have no earlier entry of their key pending."""
        ready: list[Delivery] = []
        if summaries := {n: self.reader.summary(n) for n in by_partition(self._free())}:
            self.checkpoints.verify(summaries)
            self._checkpoint = sum(s.note.number for s in summaries.values() if s.note)
            is_alone = all(summary.own == summary.pending for summary in summaries.values())
            self.pace.stretch = STRETCH_WHEN_ALONE if is_alone else 1
        for partition, summary in summaries.items():
            ahead = self._ahead.setdefault(partition, PendingAhead(self.reader, partition))
            own, through = self.in_flight.own[partition], self.checkpoints.through(partition)
            self.in_flight.drop(ahead.lost(own, summary))
            waiting = [d for d in self.in_flight.waiting if d.entry.partition == partition]
            if waiting and self._restorer.close_gaps(waiting, summary.removed, through):
                free = [d for d in self._free() if d.entry.partition == partition]
                is_ordered = self.group.options.ordered
                ready += ahead.ready(free, own, summary) if free and is_ordered else free
        self._note_stalled(set(self._free()).difference(ready), bool(ready))
        self.claim_is_due |= bool(self._stalled) and any(s.released for s in summaries.values())
        return ready

    def _note_stalled(self, stalled: set[Delivery], has_moved: bool) -> None:
        shortest, longest = STALL_WAITS
        self._stall_wait = shortest if has_moved else min(self._stall_wait * 1.5, longest)
        self._stalled, self._stall_wait = stalled, max(self._stall_wait, shortest)
        self.look_at = time.monotonic() + self._stall_wait if stalled else math.inf

    def _make_room(self) -> None:
        """Get past a backlog that only waits for its keys."""
        waiting, now = list(self.in_flight.waiting), time.monotonic()
        if not self._stalled.issuperset(self._free()):
            return
        passed = sum(ahead.passed for ahead in self._ahead.values())
        if self._blockage.entry is not waiting[0]:
            self._blockage = _Blockage(waiting[0], now, passed)
        elif passed > self._blockage.rivals_passed and not self.in_flight.taken:
            self._step_aside()
            return
        is_stuck = now - self._blockage.since > COPY_AFTER
        if (is_stuck or not self._stalled) and self.is_worth_storing():
            self.busy.keys.update(delivery.key for delivery in waiting)
        if is_stuck:
            self._blockage = _Blockage()
            for held in by_partition(waiting).values():
                self._store_behind_copies(held)
        self.look_at = min(self.look_at, now + STALL_WAITS[1])

    def _step_aside(self) -> None:
        """Another worker is getting on with these keys, and stores them if it finds them slow."""
        self.aside.begin(self.in_flight.waiting, self._checkpoint)
        self.let_go(of_all=True)
        self._stalled, self.look_at = set(), self.aside.until

    def _store_behind_copies(self, held: list[Delivery]) -> None:
        keys = {delivery.key for delivery in held}
        for page in pending_of_keys(self.reader, held, keys, held[-1].position):
            # A deleted entry might have had any key, so nothing may pass it.
            self.store(known := list(takewhile(lambda d: d.entry.fields, page)))
            if len(known) < len(page):
                return

    def done(self, outcome: Outcome) -> None:
        self.in_flight.finish(outcome.deliveries)
        if outcome.duration:
            self.busy.note_run(outcome.deliveries, outcome.duration, time.monotonic())

    def take_back(self, deliveries: Sequence[Delivery]) -> None:
        self.in_flight.take_back(deliveries)

    def let_go(self, *, of_all: bool = False) -> None:
        self._release(list(self.in_flight.waiting) if of_all else self._free())

    def _release(self, deliveries: Sequence[Delivery]) -> None:
        if deliveries:
            self.claim_is_due = True
            for ahead in self._ahead.values():
                ahead.read_again()
            self.in_flight.release(deliveries)

    def flush(self, *, at_once: bool) -> None:
        if self.in_flight.finished and (at_once or time.monotonic() >= self.flush_at):
            self.flush_at = time.monotonic() + FLUSH_EVERY * self.pace.stretch
            self.in_flight.checkpoint()

    def others_hold_entries(self) -> bool:
        summaries = map(self.reader.summary, self.reader.keys)
        return any(summary.pending > summary.own for summary in summaries)

    def establish(self) -> None:
        self.checkpoints.establish()
        try:
            self.checkpoints.note_done(self._restorer.catch_up(self.checkpoints.through))
        except BaseException:  # Even a lock's timeout, which puts nothing else in doubt.
            self.checkpoints.forget()
            raise
        self.release_forgotten()

    def distrust(self) -> None:
        """After an error nothing in flight can be trusted, and a read may have gone unseen.

        What was finished and not acknowledged comes again too, in case the database has lost it.
        """
        self.in_flight.distrust()
        self._ahead.clear()
        for memory in (self._restorer, self.checkpoints, self.reader):
            memory.forget()
        self.may_have_new = self.claim_is_due = True

    def release_forgotten(self) -> None:
        for partition in self.reader.keys:
            self.reader.release_all(partition, started=False, but=self.in_flight.own[partition])
