"""The entries that one consumer holds in the PEL: keep them alive, release or acknowledge them."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress

from streams_app.broker import GroupReader
from streams_app.consumer.checkpoints import Checkpoints
from streams_app.consumer.delivery import Delivery, Run
from streams_app.consumer.held import Held
from streams_app.consumer.pacing import CHECKPOINT_EVERY
from streams_app.core.chunks import MIB
from streams_app.core.notes import RedisCheckpoint
from streams_app.errors import GroupChanged

MOST_ENTRIES = 1000
MOST_BYTES = 32 * MIB


def by_partition(deliveries: Iterable[Delivery]) -> dict[int, list[Delivery]]:
    parts = defaultdict(list)
    for delivery in deliveries:
        parts[delivery.entry.partition].append(delivery)
    return parts


def _ids(deliveries: Iterable[Delivery]) -> Iterable[tuple[int, list[str]]]:
    return ((n, [d.entry.id for d in part]) for n, part in by_partition(deliveries).items())


class InFlight(Held):
    """A method that takes a reader is also called from other threads, each with its own."""

    def __init__(self, reader: GroupReader, checkpoints: Checkpoints) -> None:
        super().__init__()
        self.reader = reader
        self.checkpoints = checkpoints
        self._committed: deque[tuple[int, list[str], RedisCheckpoint]] = deque()
        self._generation = 0
        self._checkpoint_at = 0.0
        self.stretch = 1.0

    def is_full(self) -> bool:
        return len(self) >= MOST_ENTRIES or sum(d.size for d in self.deliveries()) >= MOST_BYTES

    def add_claimed(self, deliveries: Sequence[Delivery]) -> int:
        """Return how many are new. They may be older than what is held, which stays in order."""
        with self._lock:
            known = {delivery.entry[:2] for delivery in self._held}
            new = [delivery for delivery in deliveries if delivery.entry[:2] not in known]
            self._held = dict.fromkeys(sorted([*self._held, *new], key=lambda d: d.place))
        return len(new)

    def begin_round(self) -> None:
        super().begin_round()
        self._checkpoint_at = time.monotonic() + CHECKPOINT_EVERY * self.stretch

    def start(self, run: Run) -> bool:
        return not self.checkpoints.has_reconnected() and super().start(run)

    def checkpoint_is_due(self) -> bool:
        return time.monotonic() > self._checkpoint_at

    def checkpoint(self, reader: GroupReader) -> None:
        """The only way to XACK. If it fails the entries come again, and are recognised."""
        self._checkpoint_at = time.monotonic() + CHECKPOINT_EVERY * self.stretch
        self.commit()
        self.acknowledge(reader)

    def commit(self) -> None:
        """The database's half of a checkpoint."""
        with self._lock:
            finished, self._finished, generation = self._finished, [], self._generation
        if not finished:
            return
        ids, notes = dict(_ids(finished)), None
        try:
            notes = self.checkpoints.commit(ids)
        finally:
            with self._lock:
                # A heartbeat's statement can outlast the database that had these outcomes.
                if generation == self._generation and notes:
                    self._committed += [(n, ids[n], notes[n]) for n in ids]
                elif generation == self._generation:
                    self._finished += finished

    def discard(self) -> None:
        """Forget all that has no checkpoint, so that it is never acknowledged."""
        with self._lock:
            self._held, self._finished = {}, []
            self._generation += 1

    def acknowledge(self, reader: GroupReader) -> None:
        """Redis's half."""
        with suppress(IndexError):  # Two threads take from it.
            while self._committed:
                self.checkpoints.acknowledge(reader, *self._committed.popleft())

    def commit_if_held_up(self) -> None:
        if self.is_slow():
            with suppress(GroupChanged):  # Its own thread will find that out.
                self.commit()

    def has_finished(self) -> bool:
        return bool(self._finished)

    def release(self, reader: GroupReader, deliveries: Run, *, started: bool = False) -> None:
        self.drop(deliveries)
        for partition, ids in _ids(deliveries):
            reader.release(partition, ids, started=started)

    def release_unstarted(self, reader: GroupReader) -> None:
        if (unstarted := self.take_unstarted()) is not None:
            self.release(reader, unstarted)
            with suppress(GroupChanged):
                self.acknowledge(reader)

    def keep_alive(self, reader: GroupReader) -> None:
        for partition, ids in _ids([*self._finished, *self.deliveries()]):
            reader.keep_alive(partition, ids)
