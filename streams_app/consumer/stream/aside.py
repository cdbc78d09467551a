"""Leave busy keys to the worker that is getting on with them."""

import time
from collections.abc import Collection, Iterable

from streams_app.consumer.delivery import Delivery

ASIDE_FOR = 1.0
"""Seconds between looks. Taking turns at a busy key would cost more than its events do."""
GLANCE = 20
"""Entries to read in such a look. They are out of that worker's reach meanwhile."""


class Aside:
    def __init__(self) -> None:
        self.until = 0.0
        self.keys: Collection[bytes] = ()
        self._checkpoint = 0

    def is_in_force(self) -> bool:
        return time.monotonic() < self.until

    def begin(self, waiting: Iterable[Delivery], checkpoint: int) -> None:
        self.keys = {*self.keys, *(delivery.key for delivery in waiting)}
        self.until, self._checkpoint = time.monotonic() + ASIDE_FOR, checkpoint

    def goes_on(self, held_up: Collection[Delivery], checkpoint: int) -> bool:
        """Whether a look has found only the same keys, and the group has got further."""
        is_same = bool(held_up) and all(delivery.key in self.keys for delivery in held_up)
        if not is_same or checkpoint <= self._checkpoint:
            self.keys = ()
        return bool(self.keys)
