"""What the recipes' stand-ins for other people's HTTP services share."""

import json
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


class _Request(BaseHTTPRequestHandler):
    server: "StandIn"

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status, answer = self.server.answer(self.headers, body)
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        """Each stand-in keeps its own record."""


class StandIn(ThreadingHTTPServer):
    request_queue_size = 1000

    def __init__(self, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Request)
        self.url = f"http://127.0.0.1:{self.server_port}/"

    def answer(self, headers: Message, body: bytes) -> tuple[HTTPStatus, Any]:
        """The status, and the data of the response."""
        raise NotImplementedError
