"""Tuned: a workflow with no step of its own, polling every 10 ms, and no logging.

DBOS takes a worker's whole share of a queue at each poll. So it may take many, while a lock keeps
the work itself to one thread at a time.
"""

import threading

from dbos import DBOS
from django.conf import settings

from benchmarks import work

_database = settings.DATABASES["default"]
_URL = "postgresql://{USER}@{HOST}:{PORT}/{NAME}".format(**_database)
DBOS(
    config={
        "name": "bench",
        "application_version": "1",
        "system_database_url": _URL,
        "log_level": "ERROR",
    }
)
_one_at_a_time = threading.Lock()


@DBOS.workflow()
def apply(data: work.Data) -> None:
    with _one_at_a_time:
        work.apply_once(data)


def fill_queue(count: int) -> None:
    DBOS.listen_queues([])
    DBOS.launch()
    queue = DBOS.register_queue("bench", worker_concurrency=16, polling_interval_sec=0.01)
    for data in work.events(count):
        queue.enqueue(apply, data)
    DBOS.destroy()


def consume() -> None:
    DBOS.launch()
    threading.Event().wait()
