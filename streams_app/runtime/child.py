"""A supervised process: a worker, and its line to the supervisor."""

import atexit
import ctypes
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, MutableSequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from multiprocessing.connection import Connection
from typing import NamedTuple

from django.utils import autoreload

from streams_app.errors import BrokerError, Refused
from streams_app.runtime.options import WorkerOptions
from streams_app.runtime.signals import STOP_SIGNALS, StopRequest, stop_requests
from streams_app.runtime.watchdog import try_briefly
from streams_app.runtime.worker import TIMEOUT_EXIT_CODE, Worker

logger = logging.getLogger("streams_app")

REPORT_EVERY = 0.45
METRICS_EVERY = 5.0
_PR_SET_PDEATHSIG = 1


class Order(Enum):
    STOP = "stop"
    REPORT = "report now, with metrics"


class Report(NamedTuple):
    started: bool = False
    healthy: bool = True
    retiring: bool = False
    """It takes no more work, and ends when its handlers have."""
    suspects_due: bool = False
    code_changed: bool = False
    refusal: str = ""
    metrics: object = None


@dataclass(frozen=True, kw_only=True)
class ChildOptions:
    max_memory: int | None = None
    """In megabytes."""
    reload: bool = False
    read_metrics: Callable[[], object] | None = None


def _peak_megabytes() -> float:
    import resource  # Only where there is fork.

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


class Child:
    def __init__(
        self,
        channel: Connection,
        deadlines: MutableSequence[float],
        worker: WorkerOptions,
        options: ChildOptions,
    ) -> None:
        self.channel = channel
        self.options = options
        self.worker = Worker(worker, self._tick, deadlines)
        self._signals = StopRequest()
        self._last = Report()
        self._code_changed = False
        self._report_at = self._metrics_at = 0.0

    def run(self) -> int:
        """Return the exit code."""
        if sys.platform == "linux":  # The channel's end is noticed only while Python can run.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if self.options.reload and not self.worker.options.isolated:
            threading.Thread(target=self._watch_code, name="The reloader", daemon=True).start()
        with stop_requests() as self._signals:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            refusal = ""
            try:
                self._require_room()
                self.worker.run()
            except (Refused, BrokerError) as error:
                refusal = str(error)
            self._report(refusal=refusal, with_metrics=True)
            # Error trackers and tracers send what they still hold from these.
            if self.worker.watchdog.has_abandoned:
                try_briefly(atexit._run_exitfuncs)
            else:
                atexit._run_exitfuncs()
        return 1 if refusal else TIMEOUT_EXIT_CODE if self.worker.watchdog.timed_out else 0

    def _require_room(self) -> None:
        # Not in the supervisor, whose peak includes that of whatever program started it.
        if self.options.max_memory and _peak_megabytes() >= self.options.max_memory:
            raise Refused(f"This project needs {_peak_megabytes():.0f} MB. Raise --max-memory.")

    def _watch_code(self) -> None:
        """Here and not in the supervisor, since handlers import modules that it never does."""
        try:
            autoreload.get_reloader().run(threading.main_thread())
        except SystemExit:
            self._code_changed = True

    def _tick(self, seconds: float) -> None:
        self._report()
        asked = self._receive(seconds)
        if asked is Order.STOP or self._signals.received:
            self.worker.stop_on_request()
        self._check_memory()
        self._report(with_metrics=asked is Order.REPORT)

    def _receive(self, seconds: float) -> Order | None:
        try:
            return self.channel.recv() if self.channel.poll(seconds) else None
        except (EOFError, OSError):  # The supervisor has died.
            os._exit(1)

    def _check_memory(self) -> None:
        limit, worker = self.options.max_memory, self.worker
        if limit and worker.started and not worker.stopping.is_set() and _peak_megabytes() > limit:
            worker.stopping.set()
            text = "This worker has used %.0f MB, which is over --max-memory, so it is replaced."
            logger.warning(text, _peak_megabytes())

    def _report(self, *, refusal: str = "", with_metrics: bool = False) -> None:
        worker, now = self.worker, time.monotonic()
        report = Report(
            started=worker.started,
            healthy=self._last.healthy if now < self._report_at else worker.is_healthy(),
            retiring=worker.stopping.is_set(),
            suspects_due=worker.suspects_due.is_set(),
            code_changed=self._code_changed,
            refusal=refusal,
        )
        if report == self._last and now < self._report_at and not with_metrics:
            return
        if report.suspects_due:
            worker.suspects_due.clear()
        self._last, self._report_at = report._replace(suspects_due=False), now + REPORT_EVERY
        if self.options.read_metrics and (with_metrics or now >= self._metrics_at):
            self._metrics_at = now + METRICS_EVERY
            report = report._replace(metrics=self.options.read_metrics())
        with suppress(OSError):
            self.channel.send(report)
