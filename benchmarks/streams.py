import time

from django.conf import settings

from benchmarks import work
from benchmarks.models import Effect, TrackedAccount
from streams_app import Event, Stream

BATCH = 500
stream = Stream("bench")
Stream("accounts").track(TrackedAccount, fields=["balance", "status"], bulk=False)


def handle(event: Event) -> None:
    work.insert(event.data)


def handle_slowly(event: Event) -> None:
    time.sleep(0.02)
    work.insert(event.data)


def handle_batch(events: list[Event]) -> None:
    Effect.objects.bulk_create(Effect(n=e.data["n"], key=e.data["key"]) for e in events)


if settings.HANDLER == "batch":
    stream.handler("happened", group="g", batch=BATCH)(handle_batch)
else:
    stream.handler("happened", group="g")(handle_slowly if settings.HANDLER == "slow" else handle)
