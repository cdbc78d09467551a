"""Run each clean-up task in bounded batches. Only the leading relay of the home alias does this."""

import logging
import time
from collections.abc import Iterator

from streams_app.broker import Broker, KeyState, StreamKey
from streams_app.conf import get_settings
from streams_app.core.clock import ago
from streams_app.core.entries import position_at
from streams_app.db import catalog
from streams_app.db.aliases import outbox_aliases
from streams_app.errors import BrokerError, BrokerUnavailable
from streams_app.models import StreamRecord
from streams_app.outbox.cursor import learn_groups
from streams_app.runtime.leader import prune_dedup, prune_outbox, prune_records, trim_stream
from streams_app.runtime.leader.batches import BATCH

logger = logging.getLogger("streams_app")

WARN_EVERY = 3600.0


class Housekeeper:
    def __init__(self) -> None:
        self.broker = Broker()
        self._warned_at: dict[tuple[str, str], float] = {}

    def run_round(self) -> bool:
        """Do one batch of everything. Return whether more is left."""
        aliases, workers = outbox_aliases(), catalog.live_workers()
        more: list[bool] = []
        for record in catalog.stream_records():
            try:
                more += self._tidy_stream(record, aliases, workers)
            except BrokerUnavailable:
                raise
            except BrokerError as error:
                self._warn(record.name, "", f"Housekeeping skips stream {record.name}: {error}")
        return any([*more, *prune_records.prune()])

    def _tidy_stream(
        self, record: StreamRecord, aliases: list[str], workers: prune_records.LiveWorkers
    ) -> Iterator[bool]:
        stream = record.name
        keys = [StreamKey(self.broker, stream, n) for n in catalog.partitions_ever(record)]
        for key in keys:
            state = key.inspect()
            groups = learn_groups(stream, key, state)
            trimmed = trim_stream.trim(record, key, state, groups, aliases)
            yield trimmed >= BATCH
            if not trimmed:
                self._name_laggards(record, key, state, groups)
            prune_records.remove_consumers(stream, key, state, workers)
            acknowledged = state.acknowledged_by_all(groups)
            for alias in aliases:
                yield prune_outbox.prune_sent(alias, stream, key.partition, acknowledged)
        for alias in aliases:
            yield prune_outbox.prune_cancelled(alias, stream)
        yield from prune_dedup.prune(stream, keys, aliases)

    def _name_laggards(
        self, record: StreamRecord, key: StreamKey, state: KeyState, groups: set[str]
    ) -> None:
        stalled = position_at(ago(get_settings().alert_age))
        for group in state.groups_blocking_trim(groups, record.keep, stalled):
            self._warn(
                record.name,
                group,
                f"Group {group!r} keeps {key.name} from being trimmed ({state.length:,} "
                "entries). Start its worker, or see `manage.py stream_group retire`.",
            )

    def _warn(self, stream: str, group: str, text: str) -> None:
        if time.monotonic() - self._warned_at.get((stream, group), -WARN_EVERY) >= WARN_EVERY:
            self._warned_at[stream, group] = time.monotonic()
            logger.warning("%s", text)
