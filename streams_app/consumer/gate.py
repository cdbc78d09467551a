"""May a handler start now?"""

import threading
from collections.abc import Callable

from streams_app.consumer.delivery import Run


class Gate:
    def __init__(self, stopping: threading.Event, is_paused: Callable[[], bool] = bool) -> None:
        self.stopping = stopping
        self.is_paused = is_paused

    def allows(self, run: Run) -> bool:
        """If not, this run and those after it are released."""
        return not self.stopping.is_set() and not self.is_paused()
