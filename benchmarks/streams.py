"""The handler that `settings.HANDLER` names."""

import asyncio
import os
import signal
import time
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from django.conf import settings

from benchmarks import work
from benchmarks.models import Effect, TrackedAccount
from benchmarks.timing import long_call
from streams_app import Event, Retry, Stream

stream = Stream("bench")
MIXED_STREAMS = [stream, Stream("bench2"), Stream("bench3")] if settings.HANDLER == "mixed" else []
MANY_STREAMS = [Stream(f"s{n}") for n in range(200 * (settings.HANDLER == "many"))]
MIXED_TYPES = ["happened", "changed", "moved", "ended"]
Stream("accounts").track(TrackedAccount, fields=["balance", "status"])


@dataclass
class Happened:
    id: str
    n: int
    key: int
    note: str


class Timing:
    seconds = 0.0

    def handle(self, run: Any, call_next: Any) -> None:
        started = time.perf_counter()
        call_next()
        self.seconds += time.perf_counter() - started


def handle(event: Event) -> None:
    work.insert(event.data)


def handle_typed(event: Event[Happened]) -> None:
    Effect.objects.create(n=event.data.n, key=event.data.key)


async def handle_async(event: Event) -> None:
    await Effect.objects.acreate(n=event.data["n"], key=event.data["key"])


def handle_slowly(event: Event) -> None:
    time.sleep(0.02)
    work.insert(event.data)


def handle_batch(events: list[Event]) -> None:
    work.insert_many(event.data for event in events)


def handle_after_one_retry(event: Event) -> None:
    if event.data["n"] == 0 and event.attempt == 1:
        raise Retry(after=2)
    work.insert(event.data)


def fail_one_in(count: int, event: Event) -> None:
    if event.data["n"] % count == 0 and event.attempt == 1:
        raise ConnectionError("Try again.")
    work.insert(event.data)


async def call(event: Event) -> None:
    await asyncio.sleep(0.2)


def call_in_a_thread(event: Event) -> None:
    time.sleep(0.5)


async def call_for_long(event: Event) -> None:
    await asyncio.sleep(long_call(event.business_id))


async def call_a_host(event: Event) -> None:
    if "host" in event.data:
        await asyncio.sleep(0.05)
        raise ConnectionError("It is not answering.")
    await handle_async(event)


def hang(event: Event) -> None:
    time.sleep(3600)


def crash(event: Event) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


_VARIANTS: dict[str, tuple[Any, dict[str, Any]]] = {
    "batch": (handle_batch, {"batch": work.BATCH}),
    "nothing": (lambda events: None, {"batch": work.BATCH}),
    "soak": (partial(fail_one_in, 100), {"backoff": [1]}),
    "slow": (handle_slowly, {}),
    "retry": (handle_after_one_retry, {}),
    "failing": (partial(fail_one_in, 20), {"backoff": [0]}),
    "once_per": (handle, {"once_per": "id"}),
    "async": (handle_async, {}),
    "0.2 s": (call, {"atomic": False}),
    "0.5 s": (call_in_a_thread, {"atomic": False}),
    "2 to 20 s": (call_for_long, {"atomic": False}),
    "tenants": (call, {"atomic": False}),
    "destinations": (
        call_a_host,
        {"atomic": False, "destination": lambda e: e.data.get("host", "up")},
    ),
}
_CONCURRENCY = {"0.5 s": 200, "2 to 20 s": 5000, "tenants": 100, "destinations": 100}
_CONCURRENCY["0.2 s"] = settings.AT_ONCE

if settings.HANDLER == "soak":  # Or no dedup row would go within the first hour.
    import_module("streams_app.runtime.leader.prune_dedup").CLOCK_SKEW = 0
if settings.HANDLER in _CONCURRENCY:
    stream.group("g", concurrency=_CONCURRENCY[settings.HANDLER])
for one in MANY_STREAMS:
    for name in [*MIXED_TYPES, "began"]:
        one.handler(name, group="g")(handle)
if settings.HANDLER == "typed":
    stream.handler(stream.event("happened")(Happened), group="g")(handle_typed)
elif MIXED_STREAMS:
    for one in MIXED_STREAMS:
        for name in MIXED_TYPES:
            one.handler(name, group="g")(handle)
elif not MANY_STREAMS:
    function, options = _VARIANTS.get(settings.HANDLER, (handle, {}))
    stream.handler("happened", group="g", **options)(function)
if troubled := {"hang": hang, "crash": crash}.get(settings.HANDLER):
    Stream("trouble").handler("*", group="g", timeout=1, max_attempts=4, backoff=[0.5])(troubled)
