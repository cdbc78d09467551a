"""A decoder and an upgrade that each kill their process, on the entry that asks for it."""

import os
from dataclasses import dataclass

from streams_app import Stream
from tests.probe.models import Effect


def _decode(fields):
    if fields[b"dies_in"] == b"decoder":
        os._exit(3)
    return {"type": "t", "data": {"n": int(fields[b"n"]), "dies_in": fields[b"dies_in"].decode()}}


stream = Stream("s", decoder=_decode)


@stream.event("t", version=2)
@dataclass
class Typed:
    n: int


@stream.upgrade(Typed, from_version=1)
def _upgrade(data):
    if data["dies_in"] == "upgrade":
        os._exit(3)
    return data


@stream.handler(Typed, group="g", max_attempts=3)
def _note(event):
    Effect.objects.create(group="g", n=event.data.n)
