"""The threads of the relay, the scheduler and housekeeping."""

import threading
import time
from contextlib import closing, nullcontext, suppress
from functools import partial

from streams_app.conf import get_settings
from streams_app.core.declarations import registry
from streams_app.db.aliases import candidate_aliases, has_writable_outbox, home_alias
from streams_app.db.connections import close_connections
from streams_app.db.loans import borrow
from streams_app.db.pool import ConnectionPool, Use
from streams_app.errors import SessionAltered
from streams_app.outbox.notify import waker
from streams_app.outbox.relay import Relay
from streams_app.runtime.leader.housekeeping import Housekeeper
from streams_app.runtime.leader.scheduler import Scheduler
from streams_app.runtime.task import Task

RECHECK_ALIAS_EVERY = 30.0


class _RelayOfAlias:
    """Serves an alias once it has a writable outbox. A replica or a legacy database never does."""

    def __init__(
        self, alias: str, stop: threading.Event, home: ConnectionPool, burst: bool
    ) -> None:
        self.alias = alias
        self.stop = stop
        self.pool = ConnectionPool()
        self._usable = alias == home_alias()
        at_home = nullcontext if self._usable else partial(borrow, home, home_alias())
        self.relay = Relay(alias, stop.wait, burst=burst, at_home=at_home)
        self._recheck_at = 0.0

    def step(self) -> bool:
        with borrow(self.pool, self.alias):
            if not self._usable and time.monotonic() >= self._recheck_at:
                self._usable = has_writable_outbox(self.alias)
                self._recheck_at = time.monotonic() + RECHECK_ALIAS_EVERY
                close_connections()
            if self._usable:
                return self.relay.step()
        self.stop.wait(0.05 if self.relay.burst else 1)
        return False

    def finish(self) -> None:
        with closing(self.pool), borrow(self.pool, self.alias):
            if self._usable:
                self.relay.resign()

    def task(self) -> Task:
        return Task(
            f"The relay of database {self.alias}",
            self.step,
            self.stop,
            interrupted=lambda error: self.relay.forget(),
            finish=self.finish,
        )


class Relaying:
    def __init__(
        self,
        stop: threading.Event,
        pool: ConnectionPool,
        *,
        burst: bool,
    ) -> None:
        self.stop = stop
        self.pool = pool
        self.housekeeper = Housekeeper(burst=burst)
        aliases = dict.fromkeys([home_alias(), *candidate_aliases()])
        each = [_RelayOfAlias(alias, stop, pool, burst) for alias in aliases]
        self.relays = {one.alias: one.relay for one in each}
        self.tasks = [one.task() for one in each]
        self._housekeeping_at = time.monotonic() + get_settings().housekeeping_every
        if registry.schedules():
            waker.warned_of_no_relay = True  # A tick may come before our own relay listens.
            scheduler = Scheduler(pool, stop, burst=burst)
            self.tasks.append(Task("The scheduler", scheduler.step, stop))
        if not burst:
            self.tasks.append(Task("Housekeeping", self._keep_house_when_due, stop))

    def keep_house(self) -> bool:
        """Do one round, if this process leads. Return whether more is left."""
        if not self.relays[home_alias()].leading:
            return False
        more = True
        with suppress(SessionAltered), borrow(self.pool, home_alias(), Use.HANDLER):
            more = self.housekeeper.run_round(redis_is_full=self._redis_is_full())
        for relay in self.relays.values() if self.housekeeper.has_made_room else ():
            relay.hurry()
        return more

    def _redis_is_full(self) -> bool:
        return any(relay.redis_is_full() for relay in self.relays.values())

    def _keep_house_when_due(self) -> bool:
        wait = self._housekeeping_at - time.monotonic()
        if wait > 0 and (self.stop.wait(min(wait, 1)) or not self._redis_is_full()):
            return False
        more = self.keep_house()
        every = get_settings().housekeeping_every
        self._housekeeping_at = time.monotonic() + (0.05 if more else every)
        return more

    def failures(self) -> list[BaseException]:
        return [error for relay in self.relays.values() for error in relay.failures()]
