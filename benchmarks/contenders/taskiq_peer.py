"""Tuned: the Redis Streams broker on uvloop, 200 entries a read, and no results, validation or
logging. It acknowledges after the task, so that a crash loses nothing."""

import asyncio
import logging
from typing import Any

import uvloop
from django.conf import settings
from taskiq.acks import AcknowledgeType
from taskiq.receiver import Receiver
from taskiq_redis import RedisStreamBroker

from benchmarks import calls, work

logging.disable(logging.INFO)
broker = RedisStreamBroker(settings.REDIS_URL, xread_count=200, consumer_id="0")


def fill_queue(count: int) -> None:
    task = broker.register_task(work.applying(1), task_name="apply")

    async def fill() -> None:
        await broker.startup()
        for data in work.events(count):
            await task.kiq(data)

    uvloop.run(fill())


fill_calls = fill_queue


async def _listen(function: Any, at_once: int) -> None:
    broker.register_task(function, task_name="apply")
    receiver = Receiver(
        broker,
        validate_params=False,
        max_async_tasks=at_once,
        max_prefetch=200,
        ack_type=AcknowledgeType.WHEN_EXECUTED,
    )
    await receiver.listen(asyncio.Event())


def consume(threads: int = 1) -> None:
    uvloop.run(_listen(work.applying(threads), 50))


def make_calls() -> None:
    async def call(data: work.Data) -> None:
        await made.call(data)

    async def run() -> None:
        await made.connect()
        await _listen(call, calls.AT_ONCE)

    made = calls.AsyncCalls()
    uvloop.run(run())
