"""Trim the entries that no group needs."""

from streams_app.broker import KeyState, StreamKey
from streams_app.conf import get_settings
from streams_app.core.clock import ago
from streams_app.core.entries import position_at, to_position
from streams_app.models import Lane, StreamRecord
from streams_app.outbox.cursor import sent_rows


def trim(
    record: StreamRecord, key: StreamKey, state: KeyState, groups: set[str], aliases: list[str]
) -> int:
    """Return how many went."""
    if groups and state.length <= record.keep:
        return 0
    through = to_position(state.last_id) if groups else position_at(ago(get_settings().keep_outbox))
    for alias in aliases:
        # The relay would take a trimmed entry beyond its cursor for a loss.
        for cursor in Lane.objects.using(alias).filter(stream=record.name, partition=key.partition):
            sent = sent_rows(alias, record.name, key.partition)
            if sent.filter(position__gt=cursor.mark).exists():
                through = min(through, cursor.mark)
    return key.trim(through, record.keep if groups else 0, groups)
