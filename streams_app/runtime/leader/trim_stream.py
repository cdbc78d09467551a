"""Trim the entries that no group needs."""

from collections.abc import Sequence
from enum import IntEnum

from streams_app.broker import Broker, KeyState, StreamKey, server
from streams_app.conf import get_settings
from streams_app.core.clock import ago
from streams_app.core.entries import position_at
from streams_app.models import PartitionCursor, StreamRecord
from streams_app.outbox.cursor import anchors_of

SHORT_ABOVE = 0.8
"""Of `maxmemory`."""


class Memory(IntEnum):
    AMPLE = 0
    SHORT = 1
    """`keep` gives way."""
    FULL = 2
    """So does the wait for a stream's first group."""


def memory_of(broker: Broker, *, writes_are_refused: bool) -> Memory:
    if writes_are_refused:
        return Memory.FULL
    used = max(info.memory_used for info in server.describe_servers(broker))
    return Memory.SHORT if used > SHORT_ABOVE else Memory.AMPLE


def trim(
    key: StreamKey,
    state: KeyState,
    record: StreamRecord,
    groups: set[str],
    cursors: Sequence[PartitionCursor],
    memory: Memory,
) -> int:
    """Return how many went. `state` has each group where its database is."""
    keep = min(record.keep, state.length // 2) if memory else record.keep
    aged = 0 if record.max_age is None else position_at(ago(record.max_age))
    if not state.length or (groups and state.length <= keep and aged < state.head):
        return 0
    through = state.acknowledged_by_all(groups)
    if through is None:
        expired = max(position_at(ago(get_settings().keep_outbox)), aged)
        # Only our own entries can be had again, from the outbox.
        gives_way = memory is Memory.FULL and cursors
        through, keep = (
            max(expired, min(c.acked_through for c in cursors)) if gives_way else expired,
            0,
        )
    if through < state.head:
        return 0
    # The relay would take a trimmed entry beyond its cursor for a loss.
    through = min([through, *(cursor.acked_through for cursor in cursors if anchors_of(cursor))])
    too_old = key.trim(min(through, aged), None, groups) if aged >= state.head else 0
    return too_old + key.trim(through, keep, groups)
