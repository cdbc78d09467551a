"""As `celery_peer`, on the gevent pool, with ten kept connections and no ORM."""

import time
from queue import Queue
from typing import Any

import psycopg

from benchmarks import calls, work
from benchmarks.contenders.celery_peer import QUIET, app

_connections: Queue[Any] = Queue()


def _execute(sql: str, *parameters: object) -> int:
    connection = _connections.get()
    try:
        return int(connection.execute(sql.format("%s", "%s"), parameters).rowcount)
    finally:
        _connections.put(connection)


@app.task
def call(data: work.Data) -> None:
    if not _execute(calls.LOOK, data["id"]):
        time.sleep(calls.SECONDS)
        _execute(calls.WRITE, data["id"], time.time())


def fill_calls(count: int) -> None:
    for data in work.events(count):
        call.delay(data)


def make_calls() -> None:
    for _ in range(calls.CONNECTIONS):
        _connections.put(psycopg.connect(calls.address(), autocommit=True))
    # Each greenlet acknowledges on a connection of its own, and the default allows too few.
    app.conf.broker_transport_options = {"max_connections": 2 * calls.AT_ONCE}
    app.worker_main(["worker", "--pool", "gevent", "--concurrency", str(calls.AT_ONCE), *QUIET])
