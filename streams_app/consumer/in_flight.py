"""The entries that one consumer holds in the PEL: keep them alive, release or acknowledge them."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from streams_app.broker import GroupReader
from streams_app.consumer.delivery import Delivery, Run
from streams_app.consumer.held import Held
from streams_app.core.chunks import MIB

MOST_ENTRIES = 1000
MOST_BYTES = 32 * MIB
CHECKPOINT_EVERY = 0.055
"""Often enough to free keys for other workers, and seldom enough to share each XACK."""


def by_partition(deliveries: Iterable[Delivery]) -> dict[int, list[Delivery]]:
    parts = defaultdict(list)
    for delivery in deliveries:
        parts[delivery.entry.partition].append(delivery)
    return parts


def _ids(deliveries: Iterable[Delivery]) -> Iterable[tuple[int, list[str]]]:
    return ((n, [d.entry.id for d in part]) for n, part in by_partition(deliveries).items())


class InFlight(Held):
    """A method that takes a reader is also called from other threads, each with its own."""

    def __init__(self, reader: GroupReader) -> None:
        super().__init__()
        self.reader = reader
        self._checkpoint_at = 0.0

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
        self._checkpoint_at = time.monotonic() + CHECKPOINT_EVERY

    def start(self, run: Run) -> bool:
        if (now := time.monotonic()) > self._checkpoint_at:
            self._checkpoint_at = now + CHECKPOINT_EVERY
            self.checkpoint(self.reader)
        return super().start(run)

    def checkpoint(self, reader: GroupReader) -> None:
        """The only way to XACK. Whatever makes an outcome durable must come before it.

        If this fails the entries come again, and are recognised.
        """
        for partition, ids in _ids(self.take_finished()):
            reader.acknowledge(partition, ids)

    def release(self, reader: GroupReader, deliveries: Run, *, started: bool = False) -> None:
        self.drop(deliveries)
        self.checkpoint(reader)
        for partition, ids in _ids(deliveries):
            reader.release(partition, ids, started=started)

    def release_unstarted(self, reader: GroupReader) -> None:
        if (unstarted := self.take_unstarted()) is not None:
            self.release(reader, unstarted)

    def keep_alive(self, reader: GroupReader) -> None:
        for partition, ids in _ids(self.deliveries()):
            reader.keep_alive(partition, ids)
