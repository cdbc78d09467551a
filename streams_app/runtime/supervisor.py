"""Start, watch and replace worker processes.

The supervisor has one thread and no connections, so it can fork a replacement at any moment.
"""

import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from mmap import mmap
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol

from streams_app.conf import get_settings
from streams_app.errors import Refused
from streams_app.runtime import forking
from streams_app.runtime.child import Child, ChildOptions, Order, Report
from streams_app.runtime.options import WorkerOptions
from streams_app.runtime.signals import StopRequest
from streams_app.runtime.worker import TICK, TIMEOUT_EXIT_CODE

logger = logging.getLogger("streams_app")

LONGEST_SILENCE = 2.0
"""C code that hangs while it holds the interpreter's lock also stops the watchdog."""
MOST_RETIRING = 10
"""For each of `--processes`. Beyond it, memory matters more than a prompt replacement."""
ISOLATE_EVERY = 0.5
PAUSE_AFTER_FAILED_START = 1.0
LONGEST_WAIT_FOR_METRICS = 0.5


class Monitor(Protocol):
    """The HTTP endpoint, as the supervisor uses it."""

    def fileno(self) -> int: ...
    def close(self) -> None: ...
    def note_metrics(self, pid: int, metrics: Any) -> None: ...
    def note_exit(self, pid: int) -> None: ...
    def answer(self, healthy: bool, fork: Callable[[Callable[[], int]], int]) -> None: ...
    def reap(self) -> None: ...


@dataclass(eq=False)
class _Process:
    pid: int
    channel: Connection
    isolated: bool
    deadlines: Any
    report: Report = field(default_factory=Report)
    heard_at: float = field(default_factory=time.monotonic)
    retiring: bool = False
    owes_metrics: bool = False

    def tell(self, order: Order) -> None:
        with suppress(OSError):
            self.channel.send(order)

    def is_past_saving(self, now: float) -> bool:
        """Silent, and either past a handler's timeout or, with none running, past its claims."""
        if (silence := now - self.heard_at) <= LONGEST_SILENCE:
            return False
        running = [deadline for deadline in self.deadlines if deadline]
        return now > min(running) if running else silence > get_settings().claim_after

    def retire(self) -> None:
        if not self.retiring:
            self.retiring = True
            self.tell(Order.STOP)


class Supervisor:
    def __init__(
        self,
        worker: WorkerOptions,
        child: ChildOptions,
        monitor: Monitor | None,
        stop: StopRequest,
    ) -> None:
        self._stop_request = stop
        self.worker = worker
        self.child = child
        self.processes = worker.processes
        self.monitor = monitor
        self.code_changed = False
        self._children: list[_Process] = []
        self._set_up_is_checked = self._stopping = self._suspects_due = False
        self._awaited: set[int] = set()
        self._refusal, self._exit_code = "", 0
        self._start_at = self._isolate_at = 0.0
        self._awake_at = time.monotonic()

    def run(self) -> int:
        """Return the exit code, or raise `Refused`."""
        while self._children or not self._stopping:
            if self._stop_request.received or self._refusal or self.code_changed:
                self._stop()
            else:
                self._start_missing()
                # Noted early: a signal to the whole group makes them retire before we see it.
                self._awaited = {child.pid for child in self._serving()}
            self._listen()
            self._reap()
            self._deal_with_silence()
        if self._refusal:
            raise Refused(self._refusal)
        return self._exit_code

    def _serving(self) -> list[_Process]:
        return [child for child in self._children if not child.isolated and not child.retiring]

    def _stop(self) -> None:
        self._stopping = True
        for child in self._children:
            child.retire()

    # Starting

    def _start_missing(self) -> None:
        now, checked = time.monotonic(), self._set_up_is_checked
        isolated = sum(child.isolated for child in self._children)
        room = self.processes * (MOST_RETIRING + 1) - (len(self._children) - isolated)
        missing = (self.processes if checked else 1) - len(self._serving())
        for _ in range(min(missing, room) if now >= self._start_at else 0):
            self._start(replace(self.worker, first=not checked))
        may_isolate = now >= self._isolate_at and isolated < self.worker.handler_connections
        if self._suspects_due and may_isolate:
            self._suspects_due, self._isolate_at = False, now + ISOLATE_EVERY
            self._start(replace(self.worker, first=False, isolated=True))

    def _start(self, worker: WorkerOptions) -> None:
        ours, theirs = Pipe()
        deadlines: Any = memoryview(mmap(-1, 8 * len(worker.handlers))).cast("d")

        def main() -> int:
            ours.close()
            return Child(theirs, deadlines, worker, self.child).run()

        self._children.append(_Process(self._fork(main), ours, worker.isolated, deadlines))
        theirs.close()

    def _fork(self, main: Callable[[], int]) -> int:
        def without_our_sockets() -> int:
            for child in self._children:
                child.channel.close()
            if self.monitor:
                self.monitor.close()
            return main()

        return forking.fork(without_our_sockets)

    # Watching

    def _listen(self) -> None:
        if self._receive(TICK, self.monitor) and self.monitor:
            self._gather_metrics()
            serving = self._serving()
            healthy = self._stopping or (bool(serving) and all(c.report.healthy for c in serving))
            self.monitor.answer(healthy, self._fork)

    def _receive(self, seconds: float, monitor: Any = None) -> bool:
        """Return whether a request has come to the monitor."""
        channels = {child.channel: child for child in self._children if not child.channel.closed}
        ending = len(channels) < len(self._children)
        ready = wait([*channels, *filter(None, [monitor])], 0.01 if ending else seconds)
        for channel, child in channels.items():
            if channel in ready:
                self._read(child)
        return monitor in ready

    def _read(self, child: _Process) -> None:
        try:
            while not child.channel.closed and child.channel.poll():
                self._note(child, child.channel.recv())
        except (EOFError, OSError):
            child.channel.close()

    def _note(self, child: _Process, report: Report) -> None:
        child.report, child.heard_at = report._replace(metrics=None), time.monotonic()
        child.retiring |= report.retiring
        self._set_up_is_checked |= report.started
        self._suspects_due |= report.suspects_due
        self.code_changed |= report.code_changed
        self._refusal = self._refusal or report.refusal
        if self.monitor and report.metrics is not None:
            child.owes_metrics = False
            self.monitor.note_metrics(child.pid, report.metrics)

    def _gather_metrics(self) -> None:
        now = time.monotonic()
        asked = [c for c in self._children if c.report.started and now - c.heard_at < 1]
        for child in asked if self.child.read_metrics else ():
            child.owes_metrics = True
            child.tell(Order.REPORT)
        while any(child.owes_metrics and not child.channel.closed for child in asked):
            if (left := now + LONGEST_WAIT_FOR_METRICS - time.monotonic()) <= 0:
                return
            self._receive(left)

    def _reap(self) -> None:
        for child in list(self._children):
            if (code := forking.exit_code(child.pid)) is not None:
                self._read(child)
                child.channel.close()
                self._children.remove(child)
                self._note_exit(child, code)
        if self.monitor:
            self.monitor.reap()

    def _note_exit(self, child: _Process, code: int) -> None:
        if self.monitor:
            self.monitor.note_exit(child.pid)
        if self._stop_request.received and child.pid in self._awaited:
            self._exit_code = self._exit_code or (code if code >= 0 else 128 - code)
        orderly = child.report.retiring and code in (0, TIMEOUT_EXIT_CODE)
        if orderly or self._refusal:
            return
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        logger.error("Worker process %d %s.", child.pid, how)
        # Any new process frees what the dead one held. This one may not be due a replacement.
        self._suspects_due |= child.isolated or child.retiring
        if not child.report.started and not child.isolated:
            self._start_at = time.monotonic() + PAUSE_AFTER_FAILED_START

    def _deal_with_silence(self) -> None:
        now = time.monotonic()
        was_frozen, self._awake_at = now - self._awake_at > LONGEST_SILENCE / 2, now
        for child in self._children:
            if was_frozen or not child.report.started:
                child.heard_at = now
            elif now - child.heard_at > LONGEST_SILENCE and child in self._serving():
                logger.warning("Worker process %d does not answer, so it is replaced.", child.pid)
                child.retire()
            elif child.is_past_saving(now):
                os.kill(child.pid, signal.SIGKILL)
