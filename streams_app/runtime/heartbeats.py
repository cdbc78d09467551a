"""Keep alive what this process holds, and release what waits behind a long handler.

Redis and the database each have a thread, so that an outage of one does not starve the other.
"""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from streams_app.broker import Broker, GroupReader, presence
from streams_app.conf import get_settings
from streams_app.consumer.consumer import Consumer
from streams_app.core.notes import Owner
from streams_app.db import counters, identity
from streams_app.db.aliases import home_alias
from streams_app.db.connections import close_connections
from streams_app.db.errors import DATABASE_ERRORS
from streams_app.db.leases import HeldLease
from streams_app.errors import BrokerError, BrokerFull
from streams_app.runtime.connections import ConnectionPool
from streams_app.runtime.instructions import Instructions

RELEASE_EVERY = 0.5
REFRESH_EVERY = 2.0
SAVE_COUNTERS_EVERY = 5.0


class _Every:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._next = 0.0

    def take_turn(self) -> bool:
        if due := time.monotonic() >= self._next:
            self._next = time.monotonic() + self.seconds
        return due


def _pause(stop: threading.Event) -> None:
    stop.wait(min(RELEASE_EVERY, get_settings().heartbeat_every))


class RedisHeartbeat:
    def __init__(
        self, consumers: Sequence[Consumer], answered: set[Owner], stop: threading.Event
    ) -> None:
        broker = self.broker = Broker()
        self.answered = answered
        self.stop = stop
        self._readers = {
            c.intake.in_flight: GroupReader(broker, c.group.stream, c.group.stored_name, c.name)
            for c in consumers
        }
        self._beat = _Every(get_settings().heartbeat_every * 0.9)

    def step(self) -> bool:
        _pause(self.stop)
        beat, failure = self._beat.take_turn(), None
        for in_flight, reader in self._readers.items():
            try:
                in_flight.release_unstarted(reader)
                if beat:
                    in_flight.keep_alive(reader)
            except BrokerError as error:
                failure = error
        while self.answered:
            with suppress(BrokerFull):
                presence.announce(self.broker, self.answered.pop())
        if failure:
            raise failure
        return False


class DatabaseHeartbeat:
    def __init__(
        self,
        consumers: Sequence[Consumer],
        lease: HeldLease | None,
        instructions: Instructions,
        pool: ConnectionPool,
        stop: threading.Event,
    ) -> None:
        self.consumers = consumers
        self.answered: set[Owner] = set()
        """The servers that have just answered, for the Redis heartbeat to announce."""
        self.lease = lease
        self.instructions = instructions
        self.pool = pool
        self.stop = stop
        self.name_lost = False
        every = get_settings().heartbeat_every
        self._beat, self._refresh = _Every(every * 0.75), _Every(min(REFRESH_EVERY, every))
        self._ask_servers = _Every(presence.LIFETIME / 4)
        self._save = _Every(SAVE_COUNTERS_EVERY)

    def step(self) -> bool:
        with self.pool.borrow(home_alias()):
            if self.lease is not None:
                self._keep_alive(self.lease)
                if self._refresh.take_turn():
                    self.instructions.refresh()
            if self._save.take_turn():
                counters.save()
        _pause(self.stop)
        return False

    def interrupted(self, error: BaseException) -> None:
        self._beat = _Every(self._beat.seconds)

    def _keep_alive(self, lease: HeldLease) -> None:
        if (beat := self._beat.take_turn()) and not lease.renew() and not lease.acquire():
            self.name_lost = True
        unasked = {c.alias for c in self.consumers} if self._ask_servers.take_turn() else set()
        for consumer in self.consumers:
            try:
                consumer.claims.release_unstarted()
                if beat:
                    consumer.claims.renew()
                consumer.intake.in_flight.commit_if_held_up()
                if consumer.alias in unasked and (owner := consumer.checkpoints.owner()):
                    unasked.remove(consumer.alias)
                    if identity.server_of(consumer.alias) == owner.server:
                        self.answered.add(owner)
            except DATABASE_ERRORS:  # Its own thread reports the outage; other aliases may be up.
                close_connections()

    def finish(self) -> None:
        with self.pool.borrow(home_alias()):
            counters.save()
            if self.lease is not None:
                self.lease.release()
