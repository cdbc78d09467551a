"""An isolated worker runs the suspects of one group at a time, and ends when none is due."""

import threading
from collections import deque
from collections.abc import Sequence

from streams_app.consumer.consumer import Consumer


class InTurn:
    def __init__(self, consumers: Sequence[Consumer], stopping: threading.Event) -> None:
        self.stopping = stopping
        self._left = deque(consumers)

    def step(self) -> bool:
        if not self._left[0].step():
            self._left.popleft().finish()
        if not self._left:
            self.stopping.set()
        return bool(self._left)

    def interrupted(self, error: BaseException) -> None:
        if self._left:
            self._left[0].interrupted(error)

    def finish(self) -> None:
        if self._left:
            self._left[0].finish()
