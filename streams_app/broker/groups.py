"""One consumer's view of a group, across the stream's partitions."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from streams_app.broker.connection import Broker
from streams_app.broker.streams import FIRST_ID, StreamKey, block_milliseconds
from streams_app.codec import flat_key_fields
from streams_app.declarations import StreamOptions
from streams_app.entries import Entry
from streams_app.errors import BrokerError, GroupMissing

RELEASED = "(released)"
"""The consumer that holds handed-back entries until a worker takes them."""


@dataclass(frozen=True)
class Survey:
    """What stands in the way of the entries that a consumer holds on one key."""

    not_mine: set[str]
    # For each order key, the earliest entry that is pending outside the consumer's hand.
    blockers: dict[bytes, str]
    # From this ID on, blockers are unknown: an entry was deleted, or the list is too long.
    horizon: str | None
    first_id: str | None


class GroupReader:
    def __init__(self, broker: Broker, stream: StreamOptions, group: str, consumer: str) -> None:
        self.broker = broker
        self.stream = stream
        self.group = group
        self.consumer = consumer
        self.keys: dict[int, StreamKey] = {}
        self._turns: deque[StreamKey] = deque()
        self._busy_keys = 1

    def _key(self, partition: int) -> StreamKey:
        return self.keys.get(partition) or StreamKey(self.broker, self.stream.name, partition)

    def serve(self, partitions: Iterable[int]) -> None:
        for partition in partitions:
            if partition not in self.keys:
                self.keys[partition] = self._key(partition)
                self._turns.append(self.keys[partition])
                self._busy_keys = len(self.keys)

    def create_missing(self) -> list[str]:
        """Create the group where it is missing, at the start, and name those keys."""
        created = []
        for key in self.keys.values():
            # A full Redis refuses XGROUP CREATE even for a group that exists, so look first.
            if self.group in key.inspect().groups:
                continue
            try:
                key.call("XGROUP CREATE", self.group, FIRST_ID, "MKSTREAM")
                created.append(key.name)
            except BrokerError as error:
                if "BUSYGROUP" not in str(error):
                    raise
        return created

    def read(self, count: int, wait: float) -> list[Entry]:
        """Read about `count` new entries, waiting up to `wait` seconds for the first."""
        if not self.broker.settings.cluster or len(self.keys) == 1:
            return self._read(list(self.keys.values()), count, wait)
        if wait:
            self.broker.start_peeking([key.name for key in self.keys.values()])
        entries = self._read_in_turn(count)
        if not entries and wait:
            self.broker.wait_for_peek(wait)
            entries = self._read_in_turn(count)
        return entries

    def _read_in_turn(self, count: int) -> list[Entry]:
        for _ in self.keys:
            self._turns.rotate()
            if entries := self._read([self._turns[0]], count, 0):
                return entries
        return []

    def _read(self, keys: Sequence[StreamKey], count: int, wait: float) -> list[Entry]:
        per_key = -(-count // min(self._busy_keys, len(keys)))
        command: list[Any] = ["XREADGROUP", "GROUP", self.group, self.consumer, "COUNT", per_key]
        if wait:
            command += ["BLOCK", block_milliseconds(wait)]
        partitions = {key.name.encode(): key.partition for key in keys}
        reply = self.broker.call(keys[0].name, *command, "STREAMS", *partitions, *">" * len(keys))
        self._busy_keys = len(reply or keys)
        return [
            Entry(partitions[name], entry_id.decode(), fields)
            for name, entries in reply or ()
            for entry_id, fields in entries
        ]

    def claim(self, partition: int, idle: float, count: int) -> list[tuple[Entry, int]]:
        """Take idle entries, oldest first, each with its delivery count.

        A deleted entry comes with no fields and is left as it is, because XCLAIM would drop it.
        """
        key = self._key(partition)
        reply = key.run("claim", self.group, self.consumer, int(idle * 1000), count)
        return [(Entry(partition, id_.decode(), fields), times) for id_, fields, times in reply]

    def survey(self, partition: int, ids: Sequence[str]) -> Survey:
        """`ids` must be in order."""
        names = flat_key_fields(self.stream)
        not_mine, blockers, horizon, first = self._key(partition).run(
            "survey", self.group, self.consumer, " ".join(ids), *names
        )
        return Survey(
            {entry_id.decode() for entry_id in not_mine},
            {key: entry_id.decode() for key, entry_id in blockers},
            horizon and horizon.decode(),
            first and first.decode(),
        )

    def acknowledge(self, partition: int, ids: Sequence[str]) -> None:
        self._key(partition).call("XACK", self.group, *ids)

    def keep_alive(self, partition: int, ids: Sequence[str]) -> None:
        with suppress(GroupMissing):
            self._key(partition).run("keep_alive", self.group, self.consumer, *ids)

    def release(self, partition: int, ids: Sequence[str], *, started: bool = False) -> int:
        """Let any worker take these entries at once. Unless `started`, the delivery is undone."""
        key = self._key(partition)
        try:
            return int(key.run("release", self.group, self.consumer, RELEASED, int(started), *ids))
        except GroupMissing:
            return 0

    def release_all(self, *, started: bool) -> None:
        for partition, key in self.keys.items():
            start = "-"
            with suppress(GroupMissing):
                while own := key.call("XPENDING", self.group, start, "+", 1000, self.consumer):
                    ids = [row[0].decode() for row in own]
                    self.release(partition, ids, started=started)
                    start = f"({ids[-1]}"
