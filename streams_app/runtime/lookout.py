"""Wait on Redis for all of a process's groups at once, and wake those whose streams have grown.

It reads without a group, so it takes nothing. A consumer cannot block on Redis itself, since it
has to hear from its runners too.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence

from streams_app.broker import Broker, StreamKey
from streams_app.broker.connection import PER_PEEK
from streams_app.consumer.consumer import Consumer
from streams_app.errors import BrokerError, BrokerUnavailable

TICK = 0.25
START_OVER_EVERY = 60.0
"""A stream that was made anew may have lower IDs than it had."""
_AFTER_ERROR, _WHILE_ALL_ARE_BUSY = 0.1, 0.005


class Lookout:
    def __init__(self, consumers: Sequence[Consumer], stop: threading.Event) -> None:
        self.consumers = consumers
        self.stop = stop
        self.broker = Broker()
        self._keys: dict[str, StreamKey] = {}
        self._readers: dict[str, list[Consumer]] = {}
        self._newest: dict[str, str] = {}
        """By Redis key. One that cannot be read is left out, and its readers report why."""
        self._key_count, self._check_at, self._start_over_at = 0, 0.0, 0.0

    def step(self) -> bool:
        if time.monotonic() >= self._check_at:
            self._check_keys()
        try:
            if self._newest:
                self._watch()
            else:
                self.stop.wait(TICK)
        except BrokerError:
            self._newest, self._check_at = {}, 0.0
            self.stop.wait(_AFTER_ERROR)
        return False

    def _watch(self) -> None:
        grown, was_awaited = self.broker.peek(self._newest, TICK), False
        for name, ids in grown.items():
            was_awaited |= self._tell(name)
            self._newest[name] = ids[-1]
            if len(ids) == PER_PEEK:
                self._newest[name] = self._keys[name].newest_id()
                self._tell(name)
        if grown and not was_awaited:
            self.stop.wait(_WHILE_ALL_ARE_BUSY)

    def _tell(self, name: str) -> bool:
        return any([consumer.hear_of_entries() for consumer in self._readers[name]])  # noqa: C419

    def _check_keys(self) -> None:
        now = time.monotonic()
        self._check_at, count = now + 1, sum(len(c.orders.partitions) for c in self.consumers)
        if starts_over := count != self._key_count or now >= self._start_over_at:
            self._key_count, self._start_over_at = count, now + START_OVER_EVERY
            self._list_keys()
        known = self._newest
        found = self._look_up([name for name in self._keys if starts_over or name not in known])
        if found or starts_over:
            self.broker.close()  # What it is waiting for has changed.
            self._newest = found if starts_over else known | found
        for name in self._keys:
            if name not in self._newest or self._newest[name] != known.get(name):
                self._tell(name)

    def _list_keys(self) -> None:
        self._readers = defaultdict(list)
        for consumer in self.consumers:
            for partition in consumer.orders.partitions:
                key = StreamKey(self.broker, consumer.group.stream.name, partition)
                self._keys[key.name] = key
                self._readers[key.name].append(consumer)

    def _look_up(self, names: Sequence[str]) -> dict[str, str]:
        found = {}
        for name in names:
            try:
                found[name] = self._keys[name].newest_id()
            except BrokerError as error:
                is_all_down = (
                    isinstance(error, BrokerUnavailable) and not self.broker.keys_are_apart
                )
                if is_all_down or self.stop.is_set():
                    break
        return found
