"""What this process's handlers are doing, for the watchdog, the heartbeat and crash isolation."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from streams_app.consuming import chores
from streams_app.consuming.delivery import Delivery
from streams_app.declarations import Handler
from streams_app.models import FailedEvent


class Running:
    """One call of user code."""

    abandoned = False
    coroutine: Any = None

    def __init__(self, handler: Handler, deliveries: Sequence[Delivery], worker: str) -> None:
        self.handler = handler
        self.deliveries = deliveries
        self.worker = worker
        self.deadline = time.monotonic() + handler.timeout

    def do_chores(self) -> None:
        """They belong to other events, so a log that stalls is not this handler's timeout."""
        if chores.owed():
            self.deadline = math.inf
            try:
                chores.catch_up()
            finally:
                self.deadline = time.monotonic() + self.handler.timeout


class Activity:
    def __init__(self) -> None:
        self.stopping = threading.Event()
        # Both by thread. Each thread writes only its own item, and readers take a copy.
        self.running: dict[int, Running] = {}
        self.claims: dict[int, FailedEvent] = {}
        self._changed = threading.Condition()
        self._sharing = 0
        self._wanting_solitude = 0
        self._solitary = False

    @contextmanager
    def turn(self, *, alone: bool = False) -> Iterator[None]:
        """Run handlers beside other threads, or `alone`, so that a crash has a single suspect."""
        with self._changed:
            if alone:
                self._wanting_solitude += 1
                self._changed.wait_for(lambda: not self._sharing and not self._solitary)
                self._solitary = True
            else:
                self._changed.wait_for(lambda: not self._wanting_solitude)
                self._sharing += 1
        try:
            yield
        finally:
            with self._changed:
                if alone:
                    self._wanting_solitude -= 1
                    self._solitary = False
                else:
                    self._sharing -= 1
                self._changed.notify_all()
