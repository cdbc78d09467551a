"""How much a round takes on, and which keys take more than their share."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from streams_app.consumer.delivery import Delivery
from streams_app.core.declarations import Group

ROUND_TARGET = 0.1
"""Seconds of work to take at once. More would keep keys from the other workers."""
CHECKPOINT_EVERY = 0.055
"""Often enough to free keys for other workers, and seldom enough to share each XACK."""
STRETCH_WHEN_ALONE = 1.6
"""With no other worker to keep waiting, both last longer."""
MOST_PER_ROUND = 1000

BUSY_AFTER, BUSY_WINDOW = 0.5, 5.0
"""A key is busy once it has had that many seconds of a backlog's time, within the window."""
WORTH_STORING = 0.002
"""Seconds for each event. Storing would slow a quicker handler down by too much."""
BUSY_SHARE = 0.05
"""Of the entries in flight, when there is no room for more."""


class RoundSize:
    def __init__(self, group: Group) -> None:
        self.count = self._least = max(handler.batch or 1 for handler in group.handlers)
        self.completed = 0
        """So far in this round."""

    def adjust(self, seconds: float, stretch: float = 1) -> None:
        if self.completed:
            by_time = ROUND_TARGET * stretch * self.completed / max(seconds, 1e-6) + 0.5
            batches = min(by_time, self.count * 4, MOST_PER_ROUND) // self._least
            self.count = max(int(batches), 1) * self._least
            self.completed = 0


class BusyKeys:
    """Their entries are spilled into the key queue, so that those behind them are reached."""

    def __init__(self) -> None:
        self.keys: set[bytes] = set()
        self._seconds: defaultdict[bytes, float] = defaultdict(float)
        self._window_ends = 0.0

    def clear(self) -> None:
        self.keys.clear()
        self._seconds.clear()

    def note_run(self, run: Sequence[Delivery], seconds: float, now: float) -> None:
        each = seconds / len(run)
        if each < WORTH_STORING:
            return
        if now > self._window_ends:
            self.clear()
            self._window_ends = now + BUSY_WINDOW
        for delivery in run:
            self._seconds[key := delivery.key] += each
            if self._seconds[key] >= BUSY_AFTER:
                self.keys.add(key)

    def note_full(self, blocked: Sequence[Delivery]) -> None:
        least = max(len(blocked) * BUSY_SHARE, 2)
        counts = Counter(delivery.key for delivery in blocked)
        self.keys |= {key for key, count in counts.items() if count >= least}
