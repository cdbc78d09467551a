"""The project that stored the recorded data, and that opens it again."""

import json
from pathlib import Path

RECORDING = Path(__file__).with_name("format_1.json")


def declare(world):
    """Return the stream `s`."""
    world.declare("flat", stream={"business_id_field": "id", "key_field": "user"}, backoff=[3600])
    world.declare(types=["once"], once_per="order")
    world.declare(types=["fragile"], max_attempts=1)
    return world.declare(types=["t"], backoff=[3600])


def load():
    return json.loads(RECORDING.read_text())
