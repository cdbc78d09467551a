"""Run a worker in the calling process: for `--burst`, for the relay, and where there is no fork."""

import logging
import os
from dataclasses import replace

from streams_app.runtime.options import WorkerOptions
from streams_app.runtime.signals import StopRequest
from streams_app.runtime.watchdog import try_briefly
from streams_app.runtime.worker import TIMEOUT_EXIT_CODE, Worker


class InProcess:
    """Here a suspect can be alone only if the worker stops for it, and then starts again."""

    def __init__(self, options: WorkerOptions, stop: StopRequest) -> None:
        self.options = options
        self.stop = stop
        self.worker = Worker(options, self._tick)

    def is_healthy(self) -> bool:
        return self.worker.is_healthy()

    def run(self) -> None:
        while True:
            self.worker.run()
            if self.worker.watchdog.timed_out:
                try_briefly(logging.shutdown)
                os._exit(TIMEOUT_EXIT_CODE)
            isolated = self.worker.suspects_due.is_set()
            if self.stop.received or not (isolated or self.worker.options.isolated):
                return
            self.worker = Worker(replace(self.options, first=False, isolated=isolated), self._tick)

    def _tick(self, seconds: float) -> None:
        worker = self.worker
        worker.stopping.wait(seconds)
        if self.stop.received:
            worker.stop_on_request()
        elif worker.suspects_due.is_set():
            worker.stopping.set()
