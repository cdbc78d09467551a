"""Stands in for a carrier's API, which allows five requests a second and can go down."""

import json
import threading
import time
from collections import deque
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

PER_SECOND = 5


class Call(NamedTuple):
    time: float
    status: HTTPStatus
    body: dict[str, Any]


class _Request(BaseHTTPRequestHandler):
    server: "Carrier"

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(self.server.answer(body))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """`Carrier.calls` is the log."""


class Carrier(ThreadingHTTPServer):
    def __init__(self, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Request)
        self.url = f"http://127.0.0.1:{self.server_port}/scans"
        self.is_down = False
        self.calls: list[Call] = []
        self._accepted: deque[float] = deque(maxlen=PER_SECOND)
        self._lock = threading.Lock()

    def answer(self, body: dict[str, Any]) -> HTTPStatus:
        with self._lock:
            now = time.time()
            if self.is_down:
                status = HTTPStatus.SERVICE_UNAVAILABLE
            elif len(self._accepted) == PER_SECOND and now - self._accepted[0] < 1:
                status = HTTPStatus.TOO_MANY_REQUESTS
            else:
                status = HTTPStatus.OK
                self._accepted.append(now)
            self.calls.append(Call(now, status, body))
            return status


if __name__ == "__main__":
    Carrier(8025).serve_forever()
