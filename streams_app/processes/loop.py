"""A thread that repeats one task and rides out outages."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from streams_app.errors import BrokerError
from streams_app.outages import Outage
from streams_app.storage.databases import DATABASE_ERRORS, close_connections, is_sqlite_busy

logger = logging.getLogger("streams_app")

OUTAGES = (BrokerError, *DATABASE_ERRORS)


def _nothing() -> None:
    pass


class Loop(threading.Thread):
    def __init__(
        self,
        name: str,
        step: Callable[[], bool],
        stop: threading.Event,
        *,
        interrupted: Callable[[], None] = _nothing,
        finish: Callable[[], None] = _nothing,
    ) -> None:
        super().__init__(name=name, daemon=True)
        self.step = step
        self.stop = stop
        self.interrupted = interrupted
        self.finish = finish
        self.outage = Outage(name)
        self.crash: BaseException | None = None
        self.stepped_at = time.monotonic()
        # When the last step that found nothing to do began, and the last that did ended.
        self.idle_at = self.worked_at = 0.0

    def run(self) -> None:
        try:
            while not self.stop.is_set():
                self._step()
            with suppress(*OUTAGES):
                self.finish()
        except BaseException as error:
            logger.exception("%s stopped on an unexpected error", self.name)
            self.crash = error
        finally:
            close_connections()

    def _step(self) -> None:
        began = self.stepped_at = time.monotonic()
        try:
            worked = self.step()
        except OUTAGES as error:
            if isinstance(error, DATABASE_ERRORS):
                close_connections()
            self.interrupted()
            self.worked_at = time.monotonic()
            self.stop.wait(0.05 if is_sqlite_busy(error) else self.outage.failed(error))
            return
        self.outage.ended()
        if worked:
            self.worked_at = time.monotonic()
        else:
            self.idle_at = began
