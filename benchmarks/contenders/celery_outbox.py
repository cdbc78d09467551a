"""Tuned: large batches, and no logging."""

import logging

import structlog
from django.conf import settings
from django.core.management import call_command
from django.db import transaction
from django_celery_outbox import OutboxCelery

from benchmarks import work

structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
app = OutboxCelery("bench", broker=settings.REDIS_URL)
app.conf.task_ignore_result = True
handle = app.task(work.apply_once)


def publish(count: int) -> float:
    return work.time_transactions(count, handle.delay)


def fill_outbox(count: int) -> None:
    with transaction.atomic():
        for data in work.events(count):
            handle.delay(data)


def relay() -> None:
    call_command("celery_outbox_relay", "--batch-size", "1000")
