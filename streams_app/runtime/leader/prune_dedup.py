"""Remove old dedup rows and decided dead letters, once their events cannot come again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from django.db.models import QuerySet

from streams_app.broker import KeyState, StreamKey
from streams_app.conf import get_settings
from streams_app.consumer.stored import decisions
from streams_app.core import clock, codec
from streams_app.core.declarations import registry
from streams_app.core.entries import id_instant, to_entry_id, to_position
from streams_app.errors import InvalidEvent
from streams_app.models import CompactedEvent, PartitionCursor, ProcessedEvent, StoredEvent
from streams_app.outbox.cursor import lost_rows, sent_rows, unsent_rows
from streams_app.outbox.progress import Progress
from streams_app.runtime.leader.batches import delete, raw_delete
from streams_app.runtime.leader.compact_dedup import compact, may_be_compacted

CLOCK_SKEW = 3600 * clock.SECOND
State = StoredEvent.State
Audited = Sequence[tuple[PartitionCursor, int]]
"""Each cursor, with the position up to which every group is audited."""
_Job = tuple["QuerySet[Any]", Callable[[Any], object]]
"""Rows, and what removes a batch of them."""


class _Limits(NamedTuple):
    """Times before which a dedup row is no longer needed for some purpose."""

    redelivery: int
    audit: int
    replay: int
    """Of the entries that Redis holds. A reapply must know which of them were applied."""


def _expired(stream: str, alias: str, limits: _Limits) -> Iterator[_Job]:
    settings = get_settings()
    processed = ProcessedEvent.objects.using(alias).filter(stream=stream).order_by("processed_at")
    # `__in` keeps a comparison in the SQL, which SQLite and MySQL need for the index.
    generated, given = (processed.filter(generated_id__in=[kind]) for kind in (True, False))
    old = min(limits.redelivery, clock.ago(settings.keep_processed))
    keep_ids = settings.keep_business_ids
    yield generated.filter(processed_at__lt=old), raw_delete
    if keep_ids is not None:
        # The audit would take a repeat for a hole, if the ID that it repeated were gone.
        cutoff = min(limits.redelivery, limits.audit - int(keep_ids * clock.SECOND))
        compacted = CompactedEvent.objects.using(alias).filter(stream=stream)
        for rows in (given, compacted.order_by("processed_at")):
            yield rows.filter(processed_at__lt=cutoff), raw_delete
    if keep_ids is None or keep_ids > settings.keep_processed:
        # A worker that has just found no row relies on the unique index for any newer one.
        settled = given.filter(processed_at__lt=min(old, limits.replay, clock.now() - CLOCK_SKEW))
        yield may_be_compacted(settled), compact
    decided = StoredEvent.objects.using(alias).filter(
        state__in=[State.RESOLVED, State.DISCARDED], stream=stream
    )
    yield decided.filter(updated_at__lt=old), decisions.prune


def prune(
    stream: str,
    keys: Mapping[StreamKey, KeyState],
    progress: Progress,
    aliases: list[str],
    audited: Audited,
    deadline: float,
) -> bool:
    now = clock.now()
    jobs = (job for alias in aliases for job in _expired(stream, alias, _Limits(now, now, now)))
    if not any(rows.values_list("pk")[:1] for rows, _ in jobs):
        return False
    times = [*_times_in_redis(stream, keys, progress), *_times_in_outboxes(stream, keys, aliases)]
    held = [time for key in keys for time in _first_times(stream, key, "-")]
    limits = _Limits(
        redelivery=min([now, *(time - CLOCK_SKEW for time in times)]),
        audit=min([now, *_unaudited(audited)]),
        replay=min([now, *(time - CLOCK_SKEW for time in held)]),
    )
    more = [
        delete(rows, deadline, remove)
        for alias in aliases
        for rows, remove in _expired(stream, alias, limits)
    ]
    return any(more)


def _unaudited(audited: Audited) -> Iterator[int]:
    """When the first event that is yet to be audited was published, for each cursor."""
    for cursor, position in audited:
        rows = sent_rows(cursor.alias, cursor.stream, cursor.partition).filter(
            position__gt=position
        )
        yield from map(clock.to_instant, rows.values_list("time", flat=True)[:1])


def _times_in_redis(
    stream: str, keys: Mapping[StreamKey, KeyState], progress: Progress
) -> Iterator[int]:
    """Of the first entries that a group may still read. It never goes back past its checkpoint."""
    for key, state in keys.items():
        rows = [progress.checkpoint(group, key.partition) for group in progress.groups]
        through = min((row.through if row else 0 for row in rows), default=0)
        if any(group.stored_name not in state.groups for group in progress.groups):
            yield 0  # Redis has lost the stream, and another service may be about to resend it.
        elif through < to_position(state.last_id):
            yield from _first_times(stream, key, f"({to_entry_id(through)}")


def _first_times(stream: str, key: StreamKey, start: str) -> Iterator[int]:
    """A resent entry is new, but its event is not, so look at both times."""
    for entry in key.entries(start, count=5):
        yield id_instant(entry.id)
        with suppress(InvalidEvent):
            yield codec.decode(registry.options_of(stream), entry).time


def _times_in_outboxes(
    stream: str, keys: Mapping[StreamKey, KeyState], aliases: list[str]
) -> Iterator[int]:
    """The audit and `stream_replay` need the dedup row of every event that an outbox still has."""
    for alias in aliases:
        lists = [
            lost_rows(alias, stream).order_by("position"),
            unsent_rows(alias, stream).order_by("id"),
        ]
        for rows in [*lists, *(sent_rows(alias, stream, key.partition) for key in keys)]:
            yield from map(clock.to_instant, rows.values_list("time", flat=True)[:1])
