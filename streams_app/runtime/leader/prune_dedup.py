"""Delete old dedup rows and decided dead letters, once their events cannot come again."""

from collections.abc import Iterator
from contextlib import suppress

from streams_app.broker import StreamKey
from streams_app.conf import get_settings
from streams_app.core import clock, codec
from streams_app.core.clock import ago
from streams_app.core.declarations import registry
from streams_app.core.entries import id_instant
from streams_app.errors import InvalidEvent
from streams_app.models import FailedEvent, OutboxEvent, ProcessedEvent
from streams_app.outbox.cursor import sent_rows
from streams_app.runtime.leader.batches import delete_batch

CLOCK_SKEW = 3600 * clock.SECOND


def prune(stream: str, keys: list[StreamKey], aliases: list[str]) -> Iterator[bool]:
    if (limit := _oldest_that_can_return(stream, keys, aliases)) is None:
        return
    settings = get_settings()
    keep = {True: settings.keep_processed, False: settings.keep_business_ids}
    for alias in aliases:
        processed = ProcessedEvent.objects.using(alias).filter(stream=stream)
        for generated, seconds in keep.items():
            if seconds is not None:
                # `__in` keeps a comparison in the SQL, which SQLite and MySQL need for the index.
                kind = processed.filter(generated_id__in=[generated])
                yield delete_batch(kind.filter(processed_at__lt=min(limit, ago(seconds))))
        decided = FailedEvent.objects.using(alias).filter(
            state__in=[FailedEvent.State.RESOLVED, FailedEvent.State.DISCARDED], stream=stream
        )
        yield delete_batch(decided.filter(updated_at__lt=min(limit, ago(settings.keep_processed))))


def _head_times(key: StreamKey, stream: str) -> Iterator[int]:
    """A resent entry is new, but its event is not, so look at both times."""
    for entry in key.entries(count=5):
        yield id_instant(entry.id)
        with suppress(InvalidEvent):
            yield codec.decode(registry.options_of(stream), entry).time


def _oldest_that_can_return(stream: str, keys: list[StreamKey], aliases: list[str]) -> int | None:
    """Nothing older than this is in Redis or an outbox. None if there is no telling."""
    times = [time for key in keys for time in _head_times(key, stream)]
    if not times:
        return None
    for alias in aliases:
        if (
            OutboxEvent.objects.using(alias)
            .filter(stream=stream, state=OutboxEvent.State.LOST)
            .exists()
        ):
            return None
        for key in keys:
            first = sent_rows(alias, stream, key.partition).values_list("time", flat=True).first()
            times += [clock.to_instant(first)] if first else []
    return min(times) - CLOCK_SKEW
