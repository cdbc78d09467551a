"""The relay's and housekeeping's threads."""

import threading
import time

from streams_app.conf import get_settings
from streams_app.processes.housekeeping import Housekeeper
from streams_app.processes.loop import Loop
from streams_app.publishing.relay import Relay
from streams_app.storage.databases import (
    candidate_aliases,
    close_connections,
    has_writable_outbox,
    home_alias,
)

RECHECK_ALIAS_EVERY = 30.0


class RelayTask:
    """Serves an alias once it has a writable outbox. A replica or a legacy database never does."""

    def __init__(self, alias: str, stop: threading.Event, *, burst: bool) -> None:
        self.stop = stop
        self.relay = Relay(alias, stop.wait, burst=burst)
        self._usable = False
        self._recheck_at = 0.0

    def step(self) -> bool:
        alias = self.relay.alias
        if not self._usable and time.monotonic() >= self._recheck_at:
            self._usable = alias == home_alias() or has_writable_outbox(alias)
            self._recheck_at = time.monotonic() + RECHECK_ALIAS_EVERY
            close_connections()
        if self._usable:
            return self.relay.step()
        self.stop.wait(0.05 if self.relay.burst else 1)
        return False

    def finish(self) -> None:
        if self._usable:
            self.relay.resign()


class Relaying:
    def __init__(self, stop: threading.Event, *, burst: bool) -> None:
        self.stop = stop
        self.housekeeper = Housekeeper()
        self.relays: dict[str, Relay] = {}
        self.loops: list[Loop] = []
        for alias in dict.fromkeys([home_alias(), *candidate_aliases()]):
            task = RelayTask(alias, stop, burst=burst)
            self.relays[alias] = task.relay
            name = f"The relay of database {alias}"
            self.loops.append(
                Loop(name, task.step, stop, interrupted=task.relay.forget, finish=task.finish)
            )
        self._housekeeping_at = time.monotonic() + get_settings().housekeeping_every
        if not burst:
            self.loops.append(Loop("Housekeeping", self._keep_house, stop))

    @property
    def leading(self) -> bool:
        return self.relays[home_alias()].leading

    def _keep_house(self) -> bool:
        wait = self._housekeeping_at - time.monotonic()
        if wait > 0:
            self.stop.wait(min(wait, 5))
            return False
        more = self.leading and self.housekeeper.run_round()
        self._housekeeping_at = time.monotonic() + (
            0.05 if more else get_settings().housekeeping_every
        )
        return more

    def failures(self) -> list[BaseException]:
        return [error for relay in self.relays.values() for error in relay.failures()]
