"""Tuned: asyncpg on uvloop, 200 jobs a read, and no logging. Its tables are durable."""

import json
import logging
from typing import Any

import asyncpg
import uvloop
from django.conf import settings
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from benchmarks import work

logging.disable(logging.INFO)


async def _queries() -> Any:
    database = settings.DATABASES["default"]
    address = {name.lower(): database[name] for name in ("HOST", "PORT", "USER")}
    return Queries(AsyncpgDriver(await asyncpg.connect(**address, database=database["NAME"])))


def fill_queue(count: int) -> None:
    async def fill() -> None:
        queries = await _queries()
        if await queries.has_table("pgqueuer"):
            await queries.uninstall()
        await queries.install()
        payloads = [json.dumps(data).encode() for data in work.events(count)]
        await queries.enqueue(["apply"] * count, payloads, [0] * count)

    uvloop.run(fill())


def consume(threads: int = 1) -> None:
    apply = work.applying(threads)

    async def handle(job: Job) -> None:
        await apply(json.loads(job.payload))

    async def run() -> None:
        manager = QueueManager(await _queries())
        manager.entrypoint("apply")(handle)
        await manager.run(batch_size=200, max_concurrent_tasks=1000)

    uvloop.run(run())
