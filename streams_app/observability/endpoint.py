"""A worker's small HTTP server: /healthz for a liveness probe, /metrics for Prometheus."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from streams_app.db.aliases import home_alias
from streams_app.db.loans import borrow
from streams_app.db.pool import ConnectionPool
from streams_app.errors import Refused
from streams_app.runtime import forking

if TYPE_CHECKING:
    from streams_app.observability.metrics import Metrics

_TEXT = "text/plain; charset=utf-8"
_MOST_RESPONDERS = 32


class _Request(BaseHTTPRequestHandler):
    server: "Endpoint"
    timeout = 10

    def do_GET(self) -> None:
        status, kind, body = self.server.respond(self.path.partition("?")[0].rstrip("/"))
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and would drown the log."""


class Endpoint(ThreadingHTTPServer):
    """It answers from threads, or for a supervisor, which must have none, from processes."""

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.is_healthy: Callable[[], bool] = lambda: False
        self.metrics: Metrics | None = None
        self._responders: list[int] = []
        try:
            super().__init__((host, port), _Request)
        except OSError as error:
            raise Refused(f"Cannot listen on {host}:{port}: {error.strerror}.") from error

    def respond(self, path: str) -> tuple[int, str, bytes]:
        if path == "/healthz":
            return (
                (200, _TEXT, b"ok\n") if self.is_healthy() else (503, _TEXT, b"a worker is stuck\n")
            )
        if path != "/metrics":
            return 404, _TEXT, b"Try /healthz or /metrics.\n"
        if self.metrics is None:
            return 404, _TEXT, b"Install the prometheus extra of django-streams-app.\n"
        with closing(ConnectionPool()) as pool, borrow(pool, home_alias()):
            return 200, *self.metrics.render()

    @contextmanager
    def answering_in_threads(self, is_healthy: Callable[[], bool]) -> Iterator[None]:
        self.is_healthy = is_healthy
        threading.Thread(target=self.serve_forever, name="HTTP endpoint", daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()

    # For the supervisor

    def close(self) -> None:
        self.socket.close()

    def note_metrics(self, pid: int, metrics: Any) -> None:
        assert self.metrics is not None
        self.metrics.children.note(pid, metrics)

    def note_exit(self, pid: int) -> None:
        if self.metrics is not None:
            self.metrics.children.note_exit(pid)

    def answer(self, healthy: bool, fork: Callable[[Callable[[], int]], int]) -> None:
        def respond() -> int:
            self.is_healthy = lambda: healthy
            with suppress(OSError):
                self.finish_request(client, address)
            return 0

        self.socket.setblocking(False)
        with suppress(OSError):
            client, address = self.get_request()
            with client:
                if len(self._responders) < _MOST_RESPONDERS:
                    self._responders.append(fork(respond))

    def reap(self) -> None:
        self._responders = [pid for pid in self._responders if forking.exit_code(pid) is None]


@contextmanager
def listening(address: tuple[str, int] | None) -> Iterator[Endpoint | None]:
    if address is None:
        yield None
        return
    with Endpoint(*address) as endpoint:
        if not find_spec("prometheus_client"):
            yield endpoint
            return
        from streams_app.observability.metrics import Metrics

        with closing(Metrics()) as endpoint.metrics:
            yield endpoint
