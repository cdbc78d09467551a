"""The events, and the work that every contender does for each."""

import json
import random
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from django.db import connection, transaction

from benchmarks.models import Effect, PlainAccount

Data = dict[str, Any]
EVENT_BYTES = 300
_DEDUP = "INSERT INTO benchmarks_seen VALUES (%s) ON CONFLICT DO NOTHING"


def events(count: int, keys: int = 10_000) -> Iterator[Data]:
    rng = random.Random(1)
    for n in range(count):
        data = {"id": uuid.uuid4().hex, "n": n, "key": rng.randrange(keys), "note": ""}
        yield data | {"note": "x" * (EVENT_BYTES - len(json.dumps(data, separators=(",", ":"))))}


def insert(data: Data) -> None:
    Effect.objects.create(n=data["n"], key=data["key"])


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
