import os
import signal
import time

from django.conf import settings

from benchmarks import work
from benchmarks.models import Effect, TrackedAccount
from streams_app import Event, Retry, Stream

BATCH = 500
stream = Stream("bench")
Stream("accounts").track(TrackedAccount, fields=["balance", "status"])


def handle(event: Event) -> None:
    work.insert(event.data)


def handle_slowly(event: Event) -> None:
    time.sleep(0.02)
    work.insert(event.data)


def handle_batch(events: list[Event]) -> None:
    Effect.objects.bulk_create(Effect(n=e.data["n"], key=e.data["key"]) for e in events)


def handle_after_one_retry(event: Event) -> None:
    if event.data["n"] == 0 and event.attempt == 1:
        raise Retry(after=2)
    work.insert(event.data)


def hang(event: Event) -> None:
    time.sleep(3600)


def crash(event: Event) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


if settings.HANDLER == "batch":
    stream.handler("happened", group="g", batch=BATCH)(handle_batch)
else:
    special = {"slow": handle_slowly, "retry": handle_after_one_retry}
    stream.handler("happened", group="g")(special.get(settings.HANDLER, handle))
if troubled := {"hang": hang, "crash": crash}.get(settings.HANDLER):
    Stream("trouble").handler("*", group="g", timeout=1, max_attempts=4, backoff=[0.5])(troubled)
