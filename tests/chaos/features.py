"""A second stream, whose keys pass through every kind of handler."""

import asyncio
import os
import random
from dataclasses import dataclass

from django.conf import settings

from streams_app import Reject, Snooze, Stream, arelease_connection
from tests.ledger.models import Balance, Effect

features = Stream("features", keep=2000)
OPTIONS = {"backoff": (0.05, 0.3), "timeout": 15}
MIXED = ("async", "not atomic", "rated", "snoozing", "typed", "stubborn")
features.track(Balance, fields=["last"])
features.schedule("tick", every=1)
features.group("mixed", concurrency=4)
features.group("calls", concurrency=50)


class Stubborn(Exception):
    """Until an operator has mended the cause."""


@features.event("typed", version=2)
@dataclass(frozen=True)
class Typed:
    token: str
    number: int
    poison: bool
    fails: int


@features.upgrade(Typed, from_version=1)
def rename_seq(data):
    return {"number": data.pop("seq"), **data}


def effect(event, group, data=None):
    data = data or event.data
    if data["poison"]:
        raise Reject(f"poison in {data}")
    if event.attempt <= data["fails"]:
        raise ValueError(f"a planned failure of {data}")
    return Effect(group=group, key=int(event.key), seq=data["seq"], token=data["token"])


@features.handler("async", "delayed", group="mixed", **OPTIONS)
async def wait_a_moment(event):
    await asyncio.sleep(0.001)
    await effect(event, "mixed").asave()


@features.handler("not atomic", group="mixed", atomic=False, **OPTIONS)
@features.handler("rated", group="mixed", rate="100/s", **OPTIONS)
def note(event):
    effect(event, "mixed").save()


@features.handler("snoozing", group="mixed", **OPTIONS)
def snooze(event):
    effect(event, "mixed").save()
    if random.random() < 0.3:
        raise Snooze(after=0.05)


@features.handler(Typed, group="mixed", **OPTIONS)
def note_typed(event):
    effect(event, "mixed", {**vars(event.data), "seq": event.data.number}).save()


@features.handler("stubborn", group="mixed", max_attempts=3, **OPTIONS)
def fail_until_mended(event):
    if not os.path.exists(settings.CHAOS_MENDED):
        raise Stubborn
    effect(event, "mixed").save()


@features.handler("touched", group="debounced", debounce=0.3, **OPTIONS)
def note_the_last(event):
    effect(event, "debounced").save()


@features.handler("async", "rated", "touched", group="projection", **OPTIONS)
def project(event):
    effect(event, "projection").save()


@features.handler(
    "async",
    "typed",
    "not atomic",
    group="calls",
    atomic=False,
    destination=lambda event: int(event.key) % 3,
    **OPTIONS,
)
async def call_out(event):
    if os.path.exists(settings.CHAOS_OUTAGE):
        raise ConnectionError("the service is down")
    await Balance.objects.aexists()
    await arelease_connection()
    await asyncio.sleep(random.random() / 10)
    await effect(event, "calls", {"seq": event.data.get("number"), **event.data}).asave()


@features.handler("balance.*", group="mirror")
def mirror(event):
    Effect.objects.create(group="mirror", key=int(event.key), seq=event.data["last"], token="")


@features.handler("tick", group="clock")
def tick(event):
    Effect.objects.create(group="clock", key=0, seq=0, token=event.id)
