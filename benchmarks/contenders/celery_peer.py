"""Tuned: the solo pool, a kept database connection, unlimited prefetch, and no results, gossip or
logging. Acknowledgement is late, so that a crash loses nothing."""

from celery import Celery
from django.conf import settings

from benchmarks import work

QUIET = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel", "WARNING"]
app = Celery(broker=settings.REDIS_URL)
app.conf.update(task_acks_late=True, task_ignore_result=True, worker_prefetch_multiplier=0)
app.conf.CELERY_DB_REUSE_MAX = 10**9
handle = app.task(work.apply_once)


def fill_queue(count: int) -> None:
    for data in work.events(count):
        handle.delay(data)


def consume() -> None:
    app.worker_main(["worker", "--pool", "solo", "--concurrency", "1", *QUIET])
