"""The project that stored the recorded data, and that opens it again."""

import json
from pathlib import Path

LAST_MIGRATION = {1: "0001_initial", 2: "0003_chain_index"}


def recording(format_version):
    return Path(__file__).with_name(f"format_{format_version}.json")


def declare(world):
    """Return the stream `s`."""
    world.declare("flat", stream={"business_id_field": "id", "key_field": "user"}, backoff=[3600])
    world.declare(types=["once"], once_per="order")
    world.declare(types=["fragile"], max_attempts=1)
    return world.declare(types=["t"], backoff=[3600])


def declare_gated(world, *, rate="1/d", debounce=3600, types=("t",), **stream):
    """Return the stream `gated`, which only the second format has."""
    common = {"name": "gated", "group": "h", "stream": stream, "backoff": [3600]}
    world.declare(types=["rated"], rate=rate, **common)
    world.declare(types=["debounced"], debounce=debounce, **common)
    world.declare(types=["down"], function="fail_until_mended", **common)
    world.declare(types=["rejected"], function="reject_until_mended", **common)
    world.declare(types=["snoozed"], function="snooze_until_mended", **common)
    world.declare(types=["fragile"], max_attempts=1, **common)
    return world.declare(types=types, **common)


def load(format_version):
    return json.loads(recording(format_version).read_text())
