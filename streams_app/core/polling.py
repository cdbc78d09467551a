import time

POLL_EVERY = 1.0


class Polling:
    """Once a second, but sooner at first: a process may be taking over from one that is ending."""

    def __init__(self) -> None:
        self._started_at = time.monotonic()

    def interval(self) -> float:
        return min(0.1 + (time.monotonic() - self._started_at) / 5, POLL_EVERY)
