"""Keep alive what this process holds. Redis and the database each have a thread, so that an
outage of one does not starve the other."""

import threading
import time
from collections.abc import Sequence

from streams_app.broker import Broker, GroupReader
from streams_app.conf import get_settings
from streams_app.consuming import lines
from streams_app.consuming.activity import Activity
from streams_app.consuming.consumer import Consumer
from streams_app.declarations import Group
from streams_app.errors import BrokerError, Refused
from streams_app.hashing import partition_numbers
from streams_app.storage import directory, tallies
from streams_app.storage.databases import DATABASE_ERRORS, close_connections
from streams_app.storage.leases import HeldLease
from streams_app.storage.sql import DatabaseNow

RELIEVE_EVERY = 0.5
REFRESH_EVERY = 2.0
SAVE_TALLIES_EVERY = 5.0


class RedisHeartbeat:
    def __init__(self, consumers: Sequence[Consumer], stop: threading.Event) -> None:
        broker = Broker()
        self.stop = stop
        self._readers = {
            c: GroupReader(broker, c.group.stream, c.group.name, c.name) for c in consumers
        }
        self._beat_at = 0.0

    def step(self) -> bool:
        every = get_settings().heartbeat_every
        self.stop.wait(min(RELIEVE_EVERY, every))
        beat = time.monotonic() >= self._beat_at
        if beat:
            self._beat_at = time.monotonic() + every * 0.9
        failure = None
        for consumer, reader in self._readers.items():
            try:
                consumer.hand.relieve(reader)
                if beat:
                    consumer.hand.keep_alive(reader)
            except BrokerError as error:
                failure = error
        if failure:
            raise failure
        return False


class DatabaseHeartbeat:
    """Also reads the operator's instructions, once for all the process's consumers."""

    def __init__(self, lease: HeldLease | None, activity: Activity, stop: threading.Event) -> None:
        self.lease = lease
        self.activity = activity
        self.stop = stop
        self.name_lost: Refused | None = None
        self._partitions: dict[str, list[int]] = {}
        self._paused: set[tuple[str, str]] = set()
        self._beat_at = self._save_at = 0.0

    def instructions(self, group: Group) -> tuple[list[int], bool]:
        stream = group.stream
        partitions = self._partitions.get(stream.name) or partition_numbers(stream.partitions)
        return partitions, (stream.name, group.name) in self._paused

    def refresh(self) -> None:
        self._partitions = directory.partitions_by_stream()
        self._paused = set(
            directory.group_records().filter(paused=True).values_list("stream", "name")
        )

    def step(self) -> bool:
        settings, now = get_settings(), time.monotonic()
        if self.lease is not None:
            if now >= self._beat_at:
                if not self.lease.renew() and not self.lease.acquire():
                    self.name_lost = Refused(
                        "Another worker took this one's name while it was away."
                    )
                self._renew_claims()
                self._beat_at = now + settings.heartbeat_every * 0.75
            self.refresh()
        if now >= self._save_at:
            tallies.save()
            self._save_at = now + SAVE_TALLIES_EVERY
        self.stop.wait(min(REFRESH_EVERY, settings.heartbeat_every))
        return False

    def _renew_claims(self) -> None:
        for row in list(self.activity.claims.values()):
            try:
                lines.unchanged(row).update(due_at=DatabaseNow(get_settings().claim_after))
            except DATABASE_ERRORS:  # Its own thread reports the outage; other aliases may be up.
                close_connections()

    def finish(self) -> None:
        tallies.save()
        if self.lease is not None:
            self.lease.release()
