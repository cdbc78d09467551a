"""Threads that start when there is a job for them, and end after a while without one."""

import gc
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from types import FrameType

from streams_app.errors import Abandoned

END_IDLE_AFTER = 30.0
_listing = threading.Lock()


def stacks(threads: Iterable[threading.Thread] | None = None) -> dict[int, list[FrameType]]:
    """By thread, innermost first. Without `threads`, those of all.

    Python 3.11 may collect garbage whenever it makes a frame object. Then it deadlocks if it frees
    a thread-local, or lets the other thread run on and reads that one's freed frames.
    """
    wanted = None if threads is None else {thread.ident for thread in threads}
    with _listing:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return {
                ident: [frame for frame, _ in traceback.walk_stack(top)]
                for ident, top in sys._current_frames().items()
                if wanted is None or ident in wanted
            }
        finally:
            if was_enabled:
                gc.enable()


class Threads:
    """The standard library's pool never shrinks, and a hung job keeps its process from ending."""

    def __init__(
        self,
        name: str,
        most: int,
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.name = name
        self.most = most
        self.within = within
        self._changed = threading.Condition()
        self._jobs: deque[Callable[[], object]] = deque()
        self.count = self.jobs_begun = self._idle = 0
        self._is_closed = False
        self.working: set[threading.Thread] = set()

    def run(self, job: Callable[[], object]) -> None:
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
            if self._idle < len(self._jobs) and self.count < self.most:
                self._add()

    def has_backlog(self) -> bool:
        return len(self._jobs) > self._idle

    def grow(self) -> None:
        """By a quarter, whatever `most` is, if jobs are waiting."""
        with self._changed:
            for _ in range(min(len(self._jobs) - self._idle, self.count // 4 + 1)):
                self._add()

    def close(self) -> None:
        """Each ends once there is no job for it."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _add(self) -> None:
        try:
            threading.Thread(target=self._serve, name=self.name, daemon=True).start()
            self.count += 1
        except RuntimeError:  # The system allows no more, so the job waits for one of these.
            if not self.count:
                raise

    def _serve(self) -> None:
        with suppress(Abandoned), self.within():
            while job := self._next_job():
                try:
                    self.working.add(threading.current_thread())
                    job()
                except Abandoned:
                    with self._changed:
                        self._add()
                        self.count -= 1
                    raise
                finally:
                    self.working.discard(threading.current_thread())

    def _next_job(self) -> Callable[[], object] | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(
                lambda: self._jobs or self._is_closed, END_IDLE_AFTER if self.count > 1 else None
            )
            self._idle -= 1
            self.count -= not self._jobs
            self.jobs_begun += bool(self._jobs)
            return self._jobs.popleft() if self._jobs else None
