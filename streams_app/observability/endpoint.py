"""A worker's small HTTP server: /healthz for a liveness probe, /metrics for Prometheus."""

import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from typing import Any

from streams_app.errors import Refused
from streams_app.storage.databases import close_connections

_TEXT = "text/plain; charset=utf-8"


def _metrics() -> tuple[int, str, bytes]:
    if not find_spec("prometheus_client"):
        return 404, _TEXT, b"Install the prometheus extra of django-streams-app.\n"
    from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

    try:
        return 200, CONTENT_TYPE_LATEST, generate_latest()
    finally:
        close_connections()


def serve(host: str, port: int, is_healthy: Callable[[], bool]) -> None:
    class Requests(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0].rstrip("/")
            status, kind, body = 404, _TEXT, b"Try /healthz or /metrics.\n"
            if path == "/healthz":
                status, body = (200, b"ok\n") if is_healthy() else (503, b"a thread is stuck\n")
            elif path == "/metrics":
                status, kind, body = _metrics()
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Probes come every few seconds, and would drown the log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    if find_spec("prometheus_client"):
        from streams_app.observability import metrics

        metrics.install()
    try:
        server = Server((host, port), Requests)
    except OSError as error:
        raise Refused(f"Cannot listen on {host}:{port}: {error.strerror}.") from error
    threading.Thread(target=server.serve_forever, name="HTTP endpoint", daemon=True).start()
