"""A time limit for the user code that reads an entry: decoders, upgrades and validators.

Workers, commands and admin pages all read entries, and only workers have a watchdog. So this code
runs in a thread of its own, which is left behind if it overruns.
"""

import ctypes
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from contextvars import copy_context
from typing import Any, TypeVar

from django.db import connections

from streams_app.errors import Abandoned

T = TypeVar("T")
LIMIT = 10.0
REMEMBER_FOR = 60.0
_overran: set[int] = set()
"""What has overrun lately. It fails at once, so that one entry does not cost the limit again."""
_forget_at = 0.0


def interrupt(thread: threading.Thread) -> None:
    """Raise `Abandoned` in it, as soon as it is back in Python code."""
    if thread.is_alive() and thread.ident:
        raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
        raise_in(ctypes.c_ulong(thread.ident), ctypes.py_object(Abandoned))


class _Reader(threading.Thread):
    """It uses the waiting thread's connections, and so sees that one's transaction."""

    def __init__(self, job: Callable[[], Any]) -> None:
        super().__init__(name="Reading entries", daemon=True)
        self._job, self._variables = job, copy_context()
        self.connections = connections.all()
        self.running: tuple[float, Hashable] | None = None
        self.result: Any = None
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            for connection in self.connections:
                connections[connection.alias] = connection
            self.result = self._variables.run(self._job)
        except BaseException as error:
            self.error = error

    def finish(self) -> Hashable | None:
        """Do the job. Return what overran, if anything did."""
        with ExitStack() as stack:
            for connection in self.connections:
                connection.inc_thread_sharing()
                stack.callback(connection.dec_thread_sharing)
            self.start()
            while self.is_alive():
                self.join(LIMIT / 20)
                if (running := self.running) and time.monotonic() > running[0]:
                    self._abandon()
                    return running[1]
        return None

    def _abandon(self) -> None:
        interrupt(self)
        for connection in self.connections:  # It may be waiting for a query.
            with suppress(Exception):
                connection.connection.cancel()


def together(job: Callable[[], T]) -> T:
    """Let the `limited` calls of a job share one thread. The job is repeated if one overruns."""
    global _forget_at
    if time.monotonic() > _forget_at:
        _overran.clear()
    while (subject := (reader := _Reader(job)).finish()) is not None:
        _overran.add(hash(subject))
        _forget_at = time.monotonic() + REMEMBER_FOR
    if reader.error is not None:
        raise reader.error
    return reader.result


def limited(subject: Hashable, function: Callable[[], T]) -> T:
    """Raise `TimeoutError` if it overruns. `subject` stands for the code and its input."""
    reader = threading.current_thread()
    if not isinstance(reader, _Reader):
        return together(lambda: limited(subject, function))
    if _overran and hash(subject) in _overran:
        raise TimeoutError(f"It ran for more than {LIMIT:g} seconds.")
    outer, reader.running = reader.running, (time.monotonic() + LIMIT, subject)
    try:
        return function()
    finally:
        reader.running = outer
