"""Tuned: the Redis Streams broker on uvloop, 200 entries a read, and no results, validation or
logging. It acknowledges after the task, so that a crash loses nothing."""

import asyncio
import logging

import uvloop
from django.conf import settings
from taskiq.acks import AcknowledgeType
from taskiq.receiver import Receiver
from taskiq_redis import RedisStreamBroker

from benchmarks import work

logging.disable(logging.INFO)
broker = RedisStreamBroker(settings.REDIS_URL, xread_count=200, consumer_id="0")


def fill_queue(count: int) -> None:
    task = broker.register_task(work.applying(1), task_name="apply")

    async def fill() -> None:
        await broker.startup()
        for data in work.events(count):
            await task.kiq(data)

    uvloop.run(fill())


def consume(threads: int = 1) -> None:
    broker.register_task(work.applying(threads), task_name="apply")
    receiver = Receiver(
        broker,
        validate_params=False,
        max_async_tasks=50,
        max_prefetch=200,
        ack_type=AcknowledgeType.WHEN_EXECUTED,
    )
    uvloop.run(receiver.listen(asyncio.Event()))
