"""Events that one consumer has taken and not completed. Its thread and a heartbeat share them."""

import threading
import time
from collections.abc import Iterable, Sequence

from streams_app.conf import get_settings
from streams_app.consumer.delivery import Delivery, Run

LONGEST_ROUND = 0.5
RELEASE_AFTER = 1.0


class Held:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[Delivery, None] = {}
        self._finished: list[Delivery] = []
        # None while a round is being planned, and so nothing may be released.
        self._running: Sequence[Delivery] | None = ()
        self._since = 0.0

    def __len__(self) -> int:
        return len(self._held)

    def deliveries(self) -> list[Delivery]:
        with self._lock:
            return list(self._held)

    def add(self, deliveries: Iterable[Delivery]) -> None:
        with self._lock:
            if self._running is not None:
                self._since = time.monotonic()
            self._held.update(dict.fromkeys(deliveries))

    def drop(self, deliveries: Iterable[Delivery]) -> list[Delivery]:
        """Return those that were held."""
        with self._lock:
            return [d for d in deliveries if self._held.pop(d, False) is None]

    def finish(self, deliveries: Iterable[Delivery]) -> int:
        """Keep these for the next checkpoint. Return how many of them were held."""
        ours = self.drop(deliveries)
        with self._lock:
            self._finished += ours
        return len(ours)

    def take_finished(self) -> list[Delivery]:
        with self._lock:
            finished, self._finished = self._finished, []
            return finished

    def begin_round(self) -> None:
        with self._lock:
            self._running, self._since = None, time.monotonic()

    def leave_round(self) -> float:
        """Return how long it took."""
        with self._lock:
            began, self._running, self._since = self._since, (), time.monotonic()
            return self._since - began

    def start(self, run: Run) -> bool:
        with self._lock:
            if self._running and run[0] in self._running:  # Part of a batch that was split.
                return True
            # A first run starts however slow the planning was, unless the process was frozen.
            limit = get_settings().claim_after if self._running is None else LONGEST_ROUND
            if time.monotonic() - self._since > limit or run[0] not in self._held:
                return False
            self._running = run
            return True

    def is_slow(self) -> bool:
        return self._running is not None and time.monotonic() - self._since >= RELEASE_AFTER

    def take_unstarted(self) -> list[Delivery] | None:
        """Give up what waits behind a long handler or for a connection. None if nothing is slow."""
        with self._lock:
            if self._running is None or not self.is_slow():
                return None
            running = set(self._running)
            unstarted = [delivery for delivery in self._held if delivery not in running]
            self._held = {delivery: None for delivery in self._held if delivery in running}
            return unstarted
