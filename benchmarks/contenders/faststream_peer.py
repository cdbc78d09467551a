"""Tuned: 200 entries a read, no logging, and the ORM called on the event loop, with no thread."""

import asyncio
import os

from django.conf import settings
from faststream.redis import RedisBroker, StreamSub

from benchmarks import work

os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"
broker = RedisBroker(settings.REDIS_URL, logger=None)


def fill_queue(count: int) -> None:
    async def fill() -> None:
        client = await broker.connect()
        await client.xgroup_create("bench", "g", "0", mkstream=True)
        for data in work.events(count):
            await broker.publish(data, stream="bench")
        await broker.stop()

    asyncio.run(fill())


def consume() -> None:
    @broker.subscriber(stream=StreamSub("bench", group="g", consumer="c", max_records=200))
    async def handle(data: dict) -> None:  # type: ignore[type-arg]
        work.apply_once(data)

    async def run() -> None:
        await broker.start()
        await asyncio.Event().wait()

    asyncio.run(run())
