"""Tuned: 200 entries a read, no logging, and the ORM called on the event loop, with no thread."""

import asyncio
import os

import uvloop
from django.conf import settings
from faststream.redis import RedisBroker, StreamSub

from benchmarks import calls, work

os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"
broker = RedisBroker(settings.REDIS_URL, logger=None)


def fill_queue(count: int) -> None:
    async def fill() -> None:
        client = await broker.connect()
        await client.xgroup_create("bench", "g", "0", mkstream=True)
        async with client.pipeline(transaction=False) as pipeline:
            for data in work.events(count):
                await broker.publish(data, stream="bench", pipeline=pipeline)
            await pipeline.execute()
        await broker.stop()

    asyncio.run(fill())


def consume(batches: bool = False) -> None:
    async def handle(data: dict) -> None:  # type: ignore[type-arg]
        work.apply_once(data)

    async def handle_batch(batch: list) -> None:  # type: ignore[type-arg]
        work.apply_batch_once(batch)

    count = work.BATCH if batches else 200
    source = StreamSub("bench", group="g", consumer="c", max_records=count, batch=batches)
    broker.subscriber(stream=source)(handle_batch if batches else handle)

    async def run() -> None:
        await broker.start()
        await asyncio.Event().wait()

    asyncio.run(run())


fill_calls = fill_queue


def make_calls() -> None:
    async def call(data: dict) -> None:  # type: ignore[type-arg]
        await made.call(data)

    async def run() -> None:
        await made.connect()
        await broker.start()
        await asyncio.Event().wait()

    made, source = calls.AsyncCalls(), StreamSub("bench", group="g", consumer="c", max_records=200)
    broker.subscriber(stream=source, max_workers=calls.AT_ONCE)(call)
    uvloop.run(run())
