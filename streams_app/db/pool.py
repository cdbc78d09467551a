"""A bounded set of database connections, which threads borrow in turn."""

import logging
import threading
import time
from collections import ChainMap, deque
from contextlib import suppress
from enum import Enum
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakSet

from django.db import connections
from django.db.backends.signals import connection_created
from django.db.utils import load_backend
from django.dispatch import receiver

from streams_app.core.outages import REMIND_EVERY
from streams_app.db.aliases import group_aliases
from streams_app.db.connections import close
from streams_app.db.dialect import WORKER_OWNED
from streams_app.db.dialects import DIALECTS
from streams_app.db.errors import DATABASE_ERRORS

logger = logging.getLogger("streams_app")

CLOSE_IDLE_AFTER = 30.0
WARN_AFTER = 5.0
_opened, _opened_lock = WeakSet[Any](), threading.Lock()


class Use(Enum):
    HANDLER = "any shared slot"
    DISPATCH = "the same, or the reserved one while handlers have all the others"
    RESERVED = "the slot that no handler gets"


def new_connection(alias: str) -> Any:
    given = connections.settings[alias]
    backend = load_backend(given["ENGINE"]).DatabaseWrapper
    options = DIALECTS[backend.vendor].connection_options() if backend.vendor in DIALECTS else {}
    # Django's pool is sized for requests, and one long handler could empty it.
    options |= {name: value for name, value in given["OPTIONS"].items() if name != "pool"}
    own = {
        "OPTIONS": options,
        "CONN_MAX_AGE": given["CONN_MAX_AGE"] or None,
        "CONN_HEALTH_CHECKS": True,
        WORKER_OWNED: True,
    }
    # Not a copy, so that a password rotated in the settings is still seen.
    connection = backend(ChainMap(own, given), alias)
    connection.inc_thread_sharing()
    return connection


@receiver(connection_created)
def _begin_session(connection: Any, **kwargs: Any) -> None:
    if connection.settings_dict.get(WORKER_OWNED) and connection.vendor in DIALECTS:
        with _opened_lock:
            _opened.add(connection)
        writes = connection.alias in group_aliases()
        DIALECTS[connection.vendor].begin_session(connection, writes=writes)


def _cut_off(connection: Any) -> None:
    if connection.connection is not None and connection.vendor in DIALECTS:
        # Its own thread may close it meanwhile.
        with suppress(connection.Database.Error, AttributeError):
            DIALECTS[connection.vendor].cut_off(connection)


def cut_off_waiting() -> None:
    """A server has gone silent. Each thread that waits for an answer gets an error instead."""
    with _opened_lock:
        opened = list(_opened)
    for connection in opened:
        with suppress(connection.Database.Error, AttributeError):
            if DIALECTS[connection.vendor].is_waiting(connection):
                threading.Thread(target=_cut_off, args=[connection], daemon=True).start()


class Slot:
    """One connection for each alias. Each opens when it is first used."""

    def __init__(self, home: "list[Slot]") -> None:
        self.home = home
        """The list that it is in while it is idle."""
        self.connections: dict[str, Any] = {}
        self.use = Use.RESERVED
        self.returned_at = 0.0

    def refresh(self) -> None:
        """As Django does around a request."""
        self.connections = self.connections or {a: new_connection(a) for a in connections}
        for alias, connection in self.connections.items():
            connection.queries_log.clear()
            if connection.in_atomic_block:  # User code never left it, so it cannot be reopened.
                close(connection)
                self.connections[alias] = new_connection(alias)
                continue
            try:
                dialect = connection.connection and DIALECTS.get(connection.vendor)
                if dialect and dialect.has_been_replaced(connection):
                    close(connection)
                connection.close_if_unusable_or_obsolete()
            except DATABASE_ERRORS:
                close(connection)

    def restore_sessions(self) -> None:
        """With our limit on idling, MySQL would close a connection that is only waiting here."""
        for connection in self.connections.values():
            if connection.vendor in DIALECTS and not connection.in_atomic_block:
                DIALECTS[connection.vendor].restore_session(connection)

    def cut_off(self) -> None:
        """End its transactions, while another thread may be using it."""
        for connection in self.connections.values():
            _cut_off(connection)

    def close(self) -> None:
        for connection in self.connections.values():
            close(connection)


class ConnectionPool:
    """Has `size` shared slots and a reserved one. `loans.py` puts them to use."""

    def __init__(self) -> None:
        self.size = 0
        self.puts_settings_back = False
        """After every handler. That takes a round trip, so it is done once it has been needed."""
        self._lock = threading.Lock()
        self._shared: list[Slot] = []
        self._reserved: list[Slot] = []
        self._reserved.append(Slot(self._reserved))
        self._waiting: deque[tuple[Use, SimpleQueue[Slot]]] = deque()
        self._with_handlers = 0
        self._warned_at = -REMIND_EVERY

    def grow_to(self, size: int) -> None:
        with self._lock:
            self._shared += [Slot(self._shared) for _ in range(size - self.size)]
            self.size = max(self.size, size)

    def is_awaited(self) -> bool:
        return bool(self._waiting)

    def take(self, use: Use) -> Slot:
        with self._lock:
            if slot := self._idle_slot(use):
                self._hand_out()
                return slot
            turn = SimpleQueue[Slot]()
            # A heartbeat that waited behind many dispatchers would lose its lease.
            (self._waiting.appendleft if use is Use.RESERVED else self._waiting.append)((use, turn))
        while True:
            try:
                return turn.get(timeout=WARN_AFTER)
            except Empty:
                self._warn(use)

    def _idle_slot(self, use: Use) -> Slot | None:
        is_last_resort = use is Use.DISPATCH and self._with_handlers == self.size
        if not (idle := self._reserved if use is Use.RESERVED or is_last_resort else self._shared):
            return None
        (slot := idle.pop()).use = use
        self._with_handlers += use is Use.HANDLER
        return slot

    def _hand_out(self) -> None:
        """First come, first served, but dispatchers last.

        A run that waits behind many of those expires, and its dispatcher queues up once more.
        """
        while self._waiting and (self._shared or self._reserved):
            for waiter in sorted(self._waiting, key=lambda one: one[0] is Use.DISPATCH):
                if slot := self._idle_slot(waiter[0]):
                    self._waiting.remove(waiter)
                    waiter[1].put(slot)
                    break
            else:
                return

    def give_back(self, slot: Slot) -> None:
        slot.returned_at = time.monotonic()
        with self._lock:
            self._with_handlers -= slot.use is Use.HANDLER
            slot.home.append(slot)
            self._hand_out()

    def replace(self, slot: Slot) -> None:
        """A thread that hangs has this one."""
        (new := Slot(slot.home)).use = slot.use
        self.give_back(new)

    def _warn(self, use: Use) -> None:
        if use is Use.HANDLER and time.monotonic() - self._warned_at > REMIND_EVERY:
            self._warned_at = time.monotonic()
            logger.warning(
                "Handlers wait for a database connection, with %d in use. Raise --connections, or "
                "let those with atomic=False call release_connection() before they wait.",
                self.size,
            )

    def close_idle(self, after: float = CLOSE_IDLE_AFTER) -> None:
        with self._lock:
            for slot in [*self._shared, *self._reserved]:
                if slot.connections and time.monotonic() - slot.returned_at >= after:
                    slot.close()

    def close(self) -> None:
        self.close_idle(after=0)
