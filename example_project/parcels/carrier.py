"""Stands in for a carrier's API, which allows five requests a second and can go down."""

import json
import threading
import time
from collections import deque
from email.message import Message
from http import HTTPStatus
from typing import Any, NamedTuple

from example_project.stand_in import StandIn

PER_SECOND = 5


class Call(NamedTuple):
    time: float
    status: HTTPStatus
    body: dict[str, Any]


class Carrier(StandIn):
    def __init__(self, port: int = 0) -> None:
        super().__init__(port)
        self.is_down = False
        self.calls: list[Call] = []
        self._accepted: deque[float] = deque(maxlen=PER_SECOND)
        self._lock = threading.Lock()

    def answer(self, headers: Message, body: bytes) -> tuple[HTTPStatus, Any]:
        with self._lock:
            now = time.time()
            if self.is_down:
                status = HTTPStatus.SERVICE_UNAVAILABLE
            elif len(self._accepted) == PER_SECOND and now - self._accepted[0] < 1:
                status = HTTPStatus.TOO_MANY_REQUESTS
            else:
                status = HTTPStatus.OK
                self._accepted.append(now)
            self.calls.append(Call(now, status, json.loads(body)))
            return status, None


if __name__ == "__main__":
    Carrier(8025).serve_forever()
