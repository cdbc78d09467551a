"""The entries that one consumer holds in its PEL. Its thread and the heartbeat share this."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from streams_app.broker import GroupReader
from streams_app.consuming.delivery import Delivery

MOST_ENTRIES = 1000
MOST_BYTES = 32 * 1024 * 1024
LONGEST_ROUND = 0.5
HAND_BACK_AFTER = 1.0
ACKNOWLEDGE_EVERY = 0.055
"""Often enough to free keys for other workers, and seldom enough to share each XACK."""


def _ids_by_partition(deliveries: Iterable[Delivery]) -> dict[int, list[str]]:
    ids = defaultdict(list)
    for delivery in deliveries:
        ids[delivery.entry.partition].append(delivery.entry.id)
    return ids


def size_of(deliveries: Iterable[Delivery]) -> int:
    return sum(sum(map(len, delivery.entry.fields)) for delivery in deliveries)


class Hand:
    def __init__(self, reader: GroupReader, stopping: threading.Event) -> None:
        self.reader = reader
        self.stopping = stopping
        self.settled_count = 0
        self._lock = threading.Lock()
        self._held: dict[tuple[int, int, int], Delivery] = {}
        self._settled: list[Delivery] = []
        self._started: Sequence[Delivery] | None = None
        self._round_began = self._acknowledged_at = 0.0

    def __len__(self) -> int:
        return len(self._held)

    def deliveries(self) -> list[Delivery]:
        with self._lock:
            return [self._held[place] for place in sorted(self._held)]

    def has_room(self) -> bool:
        return len(self._held) < MOST_ENTRIES and size_of(self.deliveries()) < MOST_BYTES

    def take(self, deliveries: Iterable[Delivery]) -> int:
        """Return how many were not in hand already."""
        with self._lock:
            before = len(self._held)
            for delivery in deliveries:
                self._held.setdefault(delivery.place, delivery)
            return len(self._held) - before

    def drop(self, deliveries: Iterable[Delivery]) -> None:
        with self._lock:
            for delivery in deliveries:
                self._held.pop(delivery.place, None)

    def hand_back(self, deliveries: Sequence[Delivery]) -> None:
        self.drop(deliveries)
        for partition, ids in _ids_by_partition(deliveries).items():
            self.reader.release(partition, ids)

    def hand_back_excess(self) -> None:
        """Keep the oldest, since later entries may be waiting for them."""
        if not self.has_room():
            kept, room = 0, MOST_BYTES
            by_age = sorted(self.deliveries(), key=lambda delivery: delivery.place[1:])
            while kept < min(len(by_age), MOST_ENTRIES) and room > 0:
                room -= size_of([by_age[kept]])
                kept += 1
            self.hand_back(by_age[kept:])

    def start_round(self) -> None:
        """From now on, whatever is unstarted after a while is handed back."""
        with self._lock:
            self._round_began = self._acknowledged_at = time.monotonic()
            self._started = ()

    def restart_round(self) -> bool:
        """Allow one start however late, unless it is too late already."""
        with self._lock:
            self._started = None
            return time.monotonic() - self._round_began < LONGEST_ROUND

    def end_round(self) -> None:
        with self._lock:
            self._started = None

    def begin(self, deliveries: Sequence[Delivery]) -> bool:
        now = time.monotonic()
        if now - self._acknowledged_at > ACKNOWLEDGE_EVERY:
            self.acknowledge()
            self._acknowledged_at = now
        with self._lock:
            # The limit also stops a process that was frozen from acting on what it knew before.
            overdue = (
                self._started is not None and time.monotonic() - self._round_began > LONGEST_ROUND
            )
            if overdue or self.stopping.is_set():
                return False
            self._started = deliveries
            return True

    def settle(self, deliveries: Sequence[Delivery]) -> None:
        with self._lock:
            for delivery in deliveries:
                self._held.pop(delivery.place, None)
            self._settled += deliveries
            self.settled_count += len(deliveries)

    def acknowledge(self, reader: GroupReader | None = None) -> None:
        """If this fails the entries come again, and are recognised."""
        with self._lock:
            settled, self._settled = self._settled, []
        for partition, ids in _ids_by_partition(settled).items():
            (reader or self.reader).acknowledge(partition, ids)

    def relieve(self, reader: GroupReader) -> None:
        """From the heartbeat thread: let nothing wait behind a long handler."""
        with self._lock:
            if self._started is None or time.monotonic() - self._round_began < HAND_BACK_AFTER:
                return
            started = set(self._started)
            unstarted = [delivery for delivery in self._held.values() if delivery not in started]
            self._held = {place: d for place, d in self._held.items() if d in started}
        self.acknowledge(reader)
        for partition, ids in _ids_by_partition(unstarted).items():
            reader.release(partition, ids)

    def keep_alive(self, reader: GroupReader) -> None:
        for partition, ids in _ids_by_partition(self.deliveries()).items():
            reader.keep_alive(partition, ids)
