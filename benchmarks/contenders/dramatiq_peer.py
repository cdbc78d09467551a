"""Tuned: no middleware but retries, a deep prefetch, no logging, no process supervisor."""

import os
import threading

os.environ["dramatiq_queue_prefetch"] = "200"  # noqa: SIM112

import dramatiq
from django.conf import settings
from dramatiq.brokers.redis import RedisBroker
from dramatiq.middleware import Retries

from benchmarks import work

broker = RedisBroker(url=settings.REDIS_URL, middleware=[Retries()])
dramatiq.set_broker(broker)
handle = dramatiq.actor(work.apply_once)


def fill_queue(count: int) -> None:
    for data in work.events(count):
        handle.send(data)


def consume(threads: int = 1) -> None:
    dramatiq.Worker(broker, worker_threads=threads).start()
    threading.Event().wait()
