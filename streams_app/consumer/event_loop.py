"""The one event loop of a process. Clients that outlive a call stay bound to their first loop."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from asgiref.sync import SyncToAsync


class _SharedLoop:
    """It is never closed, but its thread runs only while someone uses it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self.thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._users = 0
        self._callbacks: deque[Callable[[], None]] = deque()
        self._is_woken = False

    def call_soon(self, callback: Callable[[], None]) -> None:
        """From any thread. Many share one wake-up, which is a system call."""
        self._callbacks.append(callback)
        if not self._is_woken and self.loop:
            self._is_woken = True
            self.loop.call_soon_threadsafe(self._run_callbacks)

    def _run_callbacks(self) -> None:
        self._is_woken = False
        while self._callbacks:
            self._callbacks.popleft()()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            # SystemExit in a task, or the watchdog's interruption, ends only that task.
            with suppress(BaseException):
                return loop.run_forever()

    def _join(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            self.loop = self.loop or asyncio.new_event_loop()
            if not self._users:
                self.thread = threading.Thread(
                    target=self._run, args=[self.loop], name="The event loop", daemon=True
                )
                self.thread.start()
            self._users += 1
            return self.loop

    def _leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self.loop and self.thread:
                self.loop.call_soon_threadsafe(self.loop.stop)
                self.thread.join()

    @contextmanager
    def used_by_this_thread(self) -> Iterator[None]:
        """Make `async_to_sync` run here as under an ASGI server, which sets the same two names."""
        local = vars(SyncToAsync.threadlocal)
        before = dict(local)
        local.update(main_event_loop=self._join(), main_event_loop_pid=os.getpid())
        try:
            yield
        finally:
            local.clear()
            local.update(before)
            self._leave()


shared = _SharedLoop()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=shared.reset)
