"""A bounded set of database connections, which threads borrow in turn."""

import logging
import threading
import time
from collections import ChainMap, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

from django.db import connections
from django.db.utils import load_backend

from streams_app.core.outages import REMIND_EVERY
from streams_app.db.connections import close
from streams_app.db.dialect import WORKER_OWNED
from streams_app.db.dialects import DIALECTS
from streams_app.db.errors import DATABASE_ERRORS, is_lock_error

logger = logging.getLogger("streams_app")

CLOSE_IDLE_AFTER = 30.0
WARN_AFTER = 5.0


def _new_connection(alias: str) -> Any:
    given = connections.settings[alias]
    own = {
        # Django's pool is sized for requests, and one long handler could empty it.
        "OPTIONS": {name: value for name, value in given["OPTIONS"].items() if name != "pool"},
        "CONN_MAX_AGE": given["CONN_MAX_AGE"] or None,
        "CONN_HEALTH_CHECKS": True,
        WORKER_OWNED: True,
    }
    # Not a copy, so that a password rotated in the settings is still seen.
    connection = load_backend(given["ENGINE"]).DatabaseWrapper(ChainMap(own, given), alias)
    connection.inc_thread_sharing()
    return connection


class _Slot:
    """One connection for each alias. Each opens when it is first used."""

    def __init__(self) -> None:
        self.connections = {alias: _new_connection(alias) for alias in connections}
        self.returned_at = 0.0

    def refresh(self, main_alias: str) -> None:
        """As Django does around a request."""
        for alias, connection in self.connections.items():
            connection.queries_log.clear()
            if connection.in_atomic_block:  # User code never left it, so it cannot be reopened.
                close(connection)
                self.connections[alias] = _new_connection(alias)
                continue
            try:
                connection.close_if_unusable_or_obsolete()
            except DATABASE_ERRORS:
                close(connection)
        # Our own statement comes first there, and an outage costs the event nothing.
        self.connections[main_alias].health_check_done = True

    def restore_sessions(self) -> None:
        """With our limit on idling, MySQL would close a connection that is only waiting here."""
        for connection in self.connections.values():
            if connection.vendor in DIALECTS and not connection.in_atomic_block:
                DIALECTS[connection.vendor].restore_session(connection)

    def close(self) -> None:
        for connection in self.connections.values():
            close(connection)


class ConnectionPool:
    """Holds at most `size` connections to each alias."""

    def __init__(self, size: int = 1, *, for_handlers: bool = False) -> None:
        self.size = size
        self.for_handlers = for_handlers
        self._lock = threading.Lock()
        # None stands for a slot that is yet to be made.
        self._idle: list[_Slot | None] = [None] * size
        self._waiting: deque[SimpleQueue[_Slot | None]] = deque()
        self._lent: dict[int, _Slot] = {}
        self._warned_at = -REMIND_EVERY

    @contextmanager
    def borrow(self, alias: str) -> Iterator[None]:
        """Make a slot this thread's `django.db.connections`, for work that is mainly on `alias`."""
        slot, thread = self._take() or _Slot(), threading.get_ident()
        self._lent[thread] = slot
        before = connections.all(initialized_only=True)
        try:
            slot.refresh(alias)
            for name, connection in slot.connections.items():
                connections[name] = connection
            yield
            slot.restore_sessions()
        except DATABASE_ERRORS as error:
            if not is_lock_error(error):  # What cut these has probably cut the idle ones too.
                slot.close()
                self.close()
            raise
        finally:
            for name in slot.connections:
                with suppress(AttributeError):
                    del connections[name]
            for connection in before:
                connections[connection.alias] = connection
            if self._lent.pop(thread, None):
                slot.returned_at = time.monotonic()
                self._give_back(slot)

    def _take(self) -> _Slot | None:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            self._waiting.append(turn := SimpleQueue[_Slot | None]())
        while True:
            try:
                return turn.get(timeout=WARN_AFTER)
            except Empty:
                self._warn()

    def _warn(self) -> None:
        if self.for_handlers and time.monotonic() - self._warned_at > REMIND_EVERY:
            self._warned_at = time.monotonic()
            text = "Groups wait for a database connection, with %d in use. Raise --connections."
            logger.warning(text, self.size)

    def _give_back(self, slot: _Slot | None) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().put(slot)
            else:
                self._idle.append(slot)

    def cut_off(self, thread: int) -> None:
        """End the transactions of a thread that hangs, and let others have its slot."""
        if slot := self._lent.pop(thread, None):
            for connection in slot.connections.values():
                if connection.connection is not None and connection.vendor in DIALECTS:
                    with suppress(connection.Database.Error):
                        DIALECTS[connection.vendor].cut_off(connection)
            self._give_back(None)

    def close_idle(self, after: float = CLOSE_IDLE_AFTER) -> None:
        with self._lock:
            for slot in self._idle:
                if slot and time.monotonic() - slot.returned_at >= after:
                    slot.close()

    def close(self) -> None:
        self.close_idle(after=0)
