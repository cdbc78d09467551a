"""The events, and the work that every contender does for each."""

import asyncio
import json
import os
import random
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import Any

from django.db import connection, transaction

from benchmarks.models import Effect, PlainAccount

Data = dict[str, Any]
EVENT_BYTES = 300
BATCH = 500
_DEDUP = (
    "INSERT IGNORE INTO benchmarks_seen VALUES (%s)"
    if connection.vendor == "mysql"
    else "INSERT INTO benchmarks_seen VALUES (%s) ON CONFLICT DO NOTHING"
)
_DEDUP_MANY = (
    "INSERT INTO benchmarks_seen SELECT unnest(%s::text[]) ON CONFLICT DO NOTHING "
    "RETURNING business_id"
)


def events(count: int, keys: int = 10_000, size: int = EVENT_BYTES) -> Iterator[Data]:
    rng = random.Random(1)
    for n in range(count):
        data = {"id": uuid.uuid4().hex, "n": n, "key": rng.randrange(keys), "note": ""}
        yield data | {"note": "x" * (size - len(json.dumps(data, separators=(",", ":"))))}


def insert(data: Data) -> None:
    Effect.objects.create(n=data["n"], key=data["key"])


def insert_many(batch: Iterable[Data]) -> None:
    Effect.objects.bulk_create(Effect(n=data["n"], key=data["key"]) for data in batch)


def apply_batch_once(batch: list[Data]) -> None:
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(_DEDUP_MANY, [[data["id"] for data in batch]])
        new = {business_id for (business_id,) in cursor.fetchall()}
        insert_many(data for data in batch if data["id"] in new)


def applying(threads: int) -> Callable[[Data], Awaitable[None]]:
    """For an async peer. With one thread, calling the ORM on the event loop is its fastest way."""
    os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"
    # Django would open a connection for each task, were they not all run in one context.
    pool, shared = ThreadPoolExecutor(threads), Context()

    async def apply(data: Data) -> None:
        if threads == 1:
            shared.run(apply_once, data)
        else:
            await asyncio.wrap_future(pool.submit(apply_once, data))

    return apply


def apply_once(data: Data) -> None:
    """The dedup row is raw SQL, which is the fastest that a peer's user could write."""
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(_DEDUP, [data["id"]])
        if cursor.rowcount:
            insert(data)


def time_transactions(count: int, publish: Callable[[Data], object]) -> float:
    """Seconds for each transaction of one insert and one `publish`, after a tenth to warm up."""
    prepared = list(events(count))
    for index, data in enumerate(prepared):
        if index == count // 10:
            started = time.perf_counter()
        with transaction.atomic():
            insert(data)
            publish(data)
    return (time.perf_counter() - started) / (count - count // 10)


def commit_times(count: int, publish: Callable[[Data], object]) -> list[float]:
    """Publish 100 events a second, and note when each transaction committed."""
    times: list[float] = []
    started = time.monotonic()
    for data in events(count):
        time.sleep(max(started + data["n"] / 100 - time.monotonic(), 0))
        with transaction.atomic():
            transaction.on_commit(lambda: times.append(time.time()))
            # Every transaction has to write, or its commit would not wait for the disk.
            PlainAccount.objects.create()
            publish(data)
    return times
