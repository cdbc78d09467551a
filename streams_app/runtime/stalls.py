"""Notice a thread that is stuck outside a handler, where no `timeout` applies."""

import logging
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import Event, Thread, current_thread
from types import FrameType
from typing import NamedTuple

from streams_app.core.masking import mask
from streams_app.core.threads import stacks
from streams_app.db.pool import ConnectionPool, cut_off_waiting
from streams_app.runtime.watchdog import in_background

logger = logging.getLogger("streams_app")

STUCK_AFTER = 30.0
_LOOKS = 15
"""Looks are counted, and not seconds, since the whole process may have been frozen."""
_DRIVERS = ("django.db.backends", "psycopg", "MySQLdb", "pymysql")


class Stall(NamedTuple):
    thread: Thread
    frames: list[FrameType]
    """Innermost first."""

    @property
    def is_in_database(self) -> bool:
        return any(_module(frame).startswith(_DRIVERS) for frame in self.frames[:5])

    def reconnect(self) -> None:
        in_background(logger.warning, "%sIts connection is opened again.", str(self))
        in_background(cut_off_waiting)

    def __str__(self) -> str:
        lines = ((frame, frame.f_lineno) for frame in reversed(self.frames[:12]))
        stack = mask("".join(traceback.StackSummary.extract(lines).format()))
        return f"{self.thread.name} has been stuck for {STUCK_AFTER:g} s. It is here:\n{stack}"


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _place(frames: list[FrameType]) -> object:
    """The call that our own code is making. A long job is no stall, since it makes new ones."""
    at = next((n for n, frame in enumerate(frames) if _module(frame).startswith("streams_app")), 0)
    if frames[at].f_code is ConnectionPool.take.__code__:  # It only waits for others.
        return object()
    return frames[max(at - 1, 0) : at + 1], frames[at].f_lasti


class Stalls:
    def __init__(self) -> None:
        self._seen: dict[Thread, tuple[object, int]] = {}
        self._look_at = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._look_at

    def look(self, threads: Iterable[Thread]) -> list[tuple[Stall, bool]]:
        """Those that are stuck, each with whether that is the first news of it."""
        self._look_at = time.monotonic() + STUCK_AFTER / _LOOKS
        by_thread = stacks(threads := list(threads))
        before, self._seen, found = self._seen, {}, []
        for thread in threads:
            if frames := by_thread.get(thread.ident or 0):
                place, (old_place, looks) = _place(frames), before.get(thread, (None, 0))
                self._seen[thread] = (place, looks := looks + 1 if place == old_place else 0)
                if looks in (_LOOKS, _LOOKS + _LOOKS // 3):
                    found.append((Stall(thread, frames), looks == _LOOKS))
        return found


@contextmanager
def reconnecting_if_silent() -> Iterator[None]:
    """For a call to the database from the thread that otherwise does the watching."""

    def watch() -> None:
        while not has_ended.wait(STUCK_AFTER / _LOOKS):
            for stall, is_new in stalls.look([own]):
                if is_new and stall.is_in_database:
                    stall.reconnect()

    own, stalls, has_ended = current_thread(), Stalls(), Event()
    watcher = in_background(watch)
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()
