"""Hand-written loops with no order, retries or recovery: the limit for this stack."""

import json
import statistics
import time
from contextlib import suppress

import redis
from django.conf import settings
from django.db import connection, transaction

from benchmarks import work
from benchmarks.models import BareOutbox

client = redis.Redis.from_url(settings.REDIS_URL, protocol=2, socket_timeout=None)
_APPEND = """
for i = 1, #ARGV, 2 do redis.call('XADD', KEYS[1], '*', 'id', ARGV[i], 'data', ARGV[i + 1]) end
"""
_UNSENT = "SELECT id, business_id, data FROM benchmarks_bareoutbox WHERE NOT sent ORDER BY id"


def _text(data: work.Data) -> str:
    return json.dumps(data, separators=(",", ":"))


def add(data: work.Data) -> None:
    client.xadd("bench", {"data": _text(data)})


def publish(count: int) -> float:
    return work.time_transactions(count, lambda data: None)


def publish_steadily(count: int) -> list[float]:
    def add_after_commit(data: work.Data) -> None:
        transaction.on_commit(lambda: add(data))

    return work.commit_times(count, add_after_commit)


def fill_outbox(count: int) -> None:
    rows = (BareOutbox(business_id=data["id"], data=_text(data)) for data in work.events(count))
    BareOutbox.objects.bulk_create(rows, batch_size=1000)


def relay() -> None:
    append = client.register_script(_APPEND)
    with connection.cursor() as cursor:
        while True:
            cursor.execute(f"{_UNSENT} LIMIT 1000")
            rows = cursor.fetchall()
            if not rows:
                return
            append(["bench"], [value for row in rows for value in row[1:]])
            ids = ",".join(str(row[0]) for row in rows)
            cursor.execute(f"UPDATE benchmarks_bareoutbox SET sent = true WHERE id IN ({ids})")


def fill_queue(count: int) -> None:
    with client.pipeline(transaction=False) as pipeline:
        for data in work.events(count):
            pipeline.xadd("bench", {"data": _text(data)})
        pipeline.execute()


def consume(batches: bool = False) -> None:
    with suppress(redis.ResponseError):
        client.xgroup_create("bench", "g", "0", mkstream=True)
    count = work.BATCH if batches else 200
    while True:
        for _, entries in client.xreadgroup("g", "bare", {"bench": ">"}, count=count, block=1000):
            events = [json.loads(fields[b"data"]) for _, fields in entries]
            if batches:
                work.apply_batch_once(events)
            else:
                for data in events:
                    work.apply_once(data)
            client.xack("bench", "g", *(entry_id for entry_id, _ in entries))


def round_trip() -> float:
    """Milliseconds to PostgreSQL and back."""
    times = []
    with connection.cursor() as cursor:
        for _ in range(500):
            started = time.perf_counter()
            cursor.execute("SELECT 1")
            times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000
