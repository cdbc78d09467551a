"""Stands in for a customer's endpoint: `python -m example_project.webhooks.receiver SECRET`."""

import hmac
import json
import sys
from email.message import Message
from http import HTTPStatus
from typing import Any

from example_project.stand_in import StandIn
from example_project.webhooks.signing import signature


class Receiver(StandIn):
    def __init__(self, secret: str, port: int = 0) -> None:
        super().__init__(port)
        self.secret = secret
        self.is_down = False
        self.payloads: dict[str, Any] = {}
        """By webhook ID, so that a repeat changes nothing."""

    def answer(self, headers: Message, body: bytes) -> tuple[HTTPStatus, Any]:
        if self.is_down:
            return HTTPStatus.SERVICE_UNAVAILABLE, None
        expected = signature(self.secret, headers["Webhook-Id"], headers["Webhook-Timestamp"], body)
        if not hmac.compare_digest(expected, headers["Webhook-Signature"]):
            return HTTPStatus.UNAUTHORIZED, None
        self.payloads.setdefault(headers["Webhook-Id"], json.loads(body))
        return HTTPStatus.OK, None


if __name__ == "__main__":
    Receiver(sys.argv[1], 8026).serve_forever()
