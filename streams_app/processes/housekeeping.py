"""Trim, prune and tidy, in bounded batches. Only the leading relay of the home alias does this."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from django.db.models import QuerySet

from streams_app import clock, codec
from streams_app.broker import Broker, KeyState, StreamKey
from streams_app.conf import DAY, get_settings
from streams_app.declarations import registry
from streams_app.entries import id_instant, position_at, to_position
from streams_app.errors import BrokerError, BrokerUnavailable, InvalidEvent
from streams_app.models import (
    FailedEvent,
    Lane,
    Lease,
    OutboxEvent,
    ProcessedEvent,
    StreamRecord,
    Tally,
)
from streams_app.publishing.lane import learn_groups, sent_rows
from streams_app.storage import directory, tallies
from streams_app.storage.databases import home_alias, outbox_aliases
from streams_app.storage.leases import WORKER_PREFIX
from streams_app.storage.sql import DatabaseNow

logger = logging.getLogger("streams_app")

State = OutboxEvent.State
BATCH = 1000
CLOCK_SKEW = 3600 * clock.SECOND
WARN_EVERY = 3600.0


def _ago(seconds: float) -> int:
    return clock.now() - int(seconds * clock.SECOND)


def _delete_batch(rows: "QuerySet[Any]") -> bool:
    """Return whether more may be left."""
    ids = list(rows.order_by().values_list("id", flat=True)[:BATCH])
    if ids:
        # One statement, with no signals and no transaction to leave open.
        rows.filter(id__in=ids).order_by()._raw_delete(rows.db)  # type: ignore[attr-defined]
    return len(ids) == BATCH


class Housekeeper:
    def __init__(self) -> None:
        self.broker = Broker()
        self._warned_at: dict[tuple[str, str], float] = {}

    def run_round(self) -> bool:
        """Do one batch of everything. Return whether more is left."""
        aliases = outbox_aliases()
        workers = directory.live_workers()
        more: list[bool] = []
        for record in directory.stream_records():
            try:
                more += self._tidy_stream(record, aliases, workers)
            except BrokerUnavailable:
                raise
            except BrokerError as error:
                self._warn(record.name, "", f"Housekeeping skips stream {record.name}: {error}")
        home = home_alias()
        old_tallies = Tally.objects.using(home).filter(minute__lt=tallies.this_minute() - 24 * 60)
        departed = Lease.objects.using(home).filter(
            name__startswith=WORKER_PREFIX, expires_at__lt=DatabaseNow(-DAY)
        )
        return any([*more, _delete_batch(old_tallies), _delete_batch(departed)])

    def _warn(self, stream: str, group: str, text: str) -> None:
        if time.monotonic() - self._warned_at.get((stream, group), -WARN_EVERY) >= WARN_EVERY:
            self._warned_at[stream, group] = time.monotonic()
            logger.warning("%s", text)

    def _tidy_stream(
        self, record: StreamRecord, aliases: list[str], workers: Any
    ) -> Iterator[bool]:
        stream = record.name
        heads = []
        for partition in directory.partitions_ever(record):
            key = StreamKey(self.broker, stream, partition)
            state = key.inspect()
            known = learn_groups(stream, key, state)
            yield self._trim(record, key, state, known, aliases)
            for group in state.groups:
                # Another service's consumers are its own business.
                if registry.find_group(stream, group):
                    live = list(workers.get((stream, group), ()))
                    key.remove_consumers(group, get_settings().claim_after * 2, live)
            heads += self._head_times(key, stream)
            for alias in aliases:
                yield self._prune_outbox(alias, key, stream, state.acknowledged_by_all(known))
        for alias in aliases:
            cancelled = OutboxEvent.objects.using(alias).filter(
                state=State.CANCELLED, stream=stream
            )
            yield _delete_batch(cancelled.filter(position__lt=_ago(get_settings().keep_outbox)))
        if heads and (horizon := self._redelivery_horizon(record, aliases, min(heads))):
            for alias in aliases:
                yield from self._prune_inbox(alias, stream, horizon)

    def _trim(
        self,
        record: StreamRecord,
        key: StreamKey,
        state: KeyState,
        known: set[str],
        aliases: list[str],
    ) -> bool:
        if known and state.length <= record.keep:
            return False
        through = (
            to_position(state.last_id) if known else position_at(_ago(get_settings().keep_outbox))
        )
        for alias in aliases:
            # The relay would take a trimmed entry above its mark for a loss.
            for lane in Lane.objects.using(alias).filter(
                stream=record.name, partition=key.partition
            ):
                if (
                    sent_rows(alias, record.name, key.partition)
                    .filter(position__gt=lane.mark)
                    .exists()
                ):
                    through = min(through, lane.mark)
        trimmed = key.trim(through, record.keep if known else 0, known)
        if not trimmed:
            stalled = position_at(_ago(get_settings().alert_age))
            for group in state.groups_blocking_trim(known, record.keep, stalled):
                self._warn(
                    record.name,
                    group,
                    f"Group {group!r} keeps {key.name} from being trimmed ({state.length:,} "
                    "entries). Start its worker, or see `manage.py stream_group retire`.",
                )
        return trimmed >= BATCH

    def _prune_outbox(
        self, alias: str, key: StreamKey, stream: str, acknowledged: int | None
    ) -> bool:
        lane = Lane.objects.using(alias).filter(stream=stream, partition=key.partition).first()
        if lane is None:
            return False
        through = min(lane.mark, position_at(_ago(get_settings().keep_outbox)))
        if acknowledged is not None:
            through = min(through, acknowledged)
        return _delete_batch(sent_rows(alias, stream, key.partition).filter(position__lte=through))

    def _head_times(self, key: StreamKey, stream: str) -> list[int]:
        """A resent entry is new, but its event is not, so look at both times."""
        times = []
        for entry in key.entries(count=5):
            times.append(id_instant(entry.id))
            with suppress(InvalidEvent):
                times.append(codec.decode(registry.options_of(stream), entry).time)
        return times

    def _redelivery_horizon(
        self, record: StreamRecord, aliases: list[str], head: int
    ) -> int | None:
        """Nothing older than this is in Redis or an outbox, so nothing older can come again."""
        times = [head]
        for alias in aliases:
            outbox = OutboxEvent.objects.using(alias).filter(stream=record.name)
            if outbox.filter(state=State.LOST).exists():
                return None
            for partition in directory.partitions_ever(record):
                first = (
                    sent_rows(alias, record.name, partition).values_list("time", flat=True).first()
                )
                times += [clock.to_instant(first)] if first else []
        return min(times) - CLOCK_SKEW

    def _prune_inbox(self, alias: str, stream: str, horizon: int) -> Iterator[bool]:
        settings = get_settings()
        processed = ProcessedEvent.objects.using(alias).filter(stream=stream)
        for generated, keep in (
            (True, settings.keep_processed),
            (False, settings.keep_business_ids),
        ):
            if keep is not None:
                # `__in` keeps a comparison in the SQL, which SQLite and MySQL need for the index.
                kind = processed.filter(generated_id__in=[generated])
                yield _delete_batch(kind.filter(processed_at__lt=min(horizon, _ago(keep))))
        tombstones = FailedEvent.objects.using(alias).filter(
            state__in=[FailedEvent.State.RESOLVED, FailedEvent.State.DISCARDED],
            stream=stream,
            updated_at__lt=min(horizon, _ago(settings.keep_processed)),
        )
        yield _delete_batch(tombstones)
