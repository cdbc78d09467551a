"""How much a dispatcher takes on, and which keys take more than their share."""

from collections import defaultdict
from collections.abc import Sequence

from streams_app.consumer.delivery import Delivery
from streams_app.core.declarations import Group

WORK_AHEAD = 0.1
"""Seconds of work to take at once. More would keep keys from the other workers."""
FLUSH_EVERY = 0.055
"""Often enough to free keys for other workers, and seldom enough to share each XACK."""
STRETCH_WHEN_ALONE = 1.6
"""With no other worker to keep waiting, both last longer."""
MOST_AT_ONCE = 1000

BUSY_AFTER, BUSY_WINDOW = 0.5, 5.0
"""A key is busy once it has had that many seconds of a backlog's time, within the window."""
WORTH_STORING, STORED_PER_SECOND = 0.002, 2000
"""Storing a backlog would slow down a handler that takes fewer seconds, or does more events."""


class Pace:
    def __init__(self, group: Group, concurrency: int) -> None:
        self.concurrency = concurrency
        self.batch = max(handler.batch or 1 for handler in group.handlers)
        self.seconds_each: float | None = None
        """For which an event has lately held a slot."""
        self.stretch = 1.0
        self._ahead = 0.0

    def note(self, events: int, seconds: float) -> None:
        each = seconds / events
        self.seconds_each = (
            each if self.concurrency == 1 else (each + (self.seconds_each or each)) / 2
        )
        by_time = WORK_AHEAD * self.stretch * self.concurrency / max(self.seconds_each, 1e-6)
        self._ahead = min(by_time + 0.5, max(self._ahead, self.batch) * 4, MOST_AT_ONCE)

    @property
    def depth(self) -> int:
        """The events that one slot gets through in that time, in whole batches."""
        return max(int(self._ahead / self.concurrency) // self.batch, 1) * self.batch

    def room(self, hunger: int, waiting: int) -> int:
        """How many events to take, given the idle slots and the events that wait for one."""
        if self.concurrency == 1:  # Taking more meanwhile would mix up the order of the stream.
            return self.depth if hunger else 0
        if not hunger and waiting > self._ahead / 2:
            return 0
        batches = hunger + int(max(self._ahead - waiting, 0)) // self.batch
        return min(batches, MOST_AT_ONCE // self.batch) * self.batch

    def is_worth_storing(self, running: int, newest_age: float) -> bool:
        """`newest_age` is for how long each event of the newest running call has run so far."""
        seconds = max(self.seconds_each or 0, newest_age)
        is_unknown = self.seconds_each is None and not running
        return is_unknown or seconds >= max(WORTH_STORING, running / STORED_PER_SECOND)


class BusyKeys:
    """Their entries are spilled into the key queue, so that those behind them are reached."""

    def __init__(self, concurrency: int) -> None:
        self.concurrency = concurrency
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
            self._seconds[key := delivery.key] += each / self.concurrency
            if self._seconds[key] >= BUSY_AFTER:
                self.keys.add(key)
