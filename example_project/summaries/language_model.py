"""Stands in for a language model's API, which is slow and limits the requests in flight."""

import json
import random
import threading
import time
from collections.abc import Callable
from email.message import Message
from http import HTTPStatus
from typing import Any

from example_project.stand_in import StandIn


class LanguageModel(StandIn):
    def __init__(self, think: Callable[[], object], most_at_once: int, port: int = 0) -> None:
        super().__init__(port)
        self.think = think
        self._places = threading.Semaphore(most_at_once)

    def answer(self, headers: Message, body: bytes) -> tuple[HTTPStatus, Any]:
        if not self._places.acquire(blocking=False):
            return HTTPStatus.TOO_MANY_REQUESTS, {"retry_after": 1}
        try:
            self.think()
        finally:
            self._places.release()
        return HTTPStatus.OK, {"text": json.loads(body)["prompt"].partition(".")[0] + "."}


if __name__ == "__main__":
    LanguageModel(lambda: time.sleep(random.uniform(2, 20)), 400, 8027).serve_forever()
