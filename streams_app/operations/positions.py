"""Where each group of a stream stands. The outbox says what is owed when Redis cannot."""

from collections.abc import Sequence
from contextlib import suppress

from streams_app.broker import Broker, GroupState, KeyState, StreamKey
from streams_app.conf import get_settings
from streams_app.consumer.stream.ownership import require_own
from streams_app.core import clock, codec
from streams_app.core.declarations import registry
from streams_app.core.entries import id_instant, id_order, position_at, to_position
from streams_app.core.notes import Owner
from streams_app.db import identity, paging
from streams_app.errors import GroupRefused, InvalidEvent
from streams_app.models import PartitionCursor
from streams_app.operations.figures import GroupStatus, StreamStatus
from streams_app.outbox.cursor import anchors_of, sent_rows
from streams_app.outbox.progress import Progress, is_behind

COUNTED_EXACTLY = 20_000
_NOT_IN_REDIS = GroupState("0-0", 0, None, None)


class Positions:
    def __init__(self, stream: StreamStatus, cursors: Sequence[PartitionCursor]) -> None:
        self.stream = stream
        self.cursors = cursors
        self.groups = registry.groups_of(stream.name)
        self._states: dict[StreamKey, KeyState] = {}
        stream.had_entries = bool(cursors)

    def inspect(self, broker: Broker, partitions: Sequence[int]) -> None:
        keys = (StreamKey(broker, self.stream.name, partition) for partition in partitions)
        self._states = {key: self._inspect(key) for key in keys}

    def add_without_redis(self, progress: Progress) -> None:
        for group in self.groups:
            status = self.stream.group(group.stored_name)
            status.backlog, status.backlog_is_estimate = 0, True
            for cursor in self.cursors:
                row = progress.checkpoint(group, cursor.partition)
                status.backlog += _owed(
                    status, cursor, max(row.through if row else 0, cursor.acked_through)
                )

    def add(self, progress: Progress, keep: int, owners: dict[str, Owner]) -> None:
        """After `inspect`. `owners` is a cache, by alias."""
        stream, states = self.stream, self._states
        stream.length = sum(state.length for state in states.values())
        stored = {name for state in states.values() for name in state.groups}
        stored |= {self._stored_name(name) for name in stream.groups}
        stalled = position_at(clock.ago(get_settings().alert_age))
        for key, state in states.items():
            stream.needs_resend |= not state.intact
            self._add_standing(key, state, progress, owners)
            state = progress.corrected(key.partition, state, self.groups)
            blocking = state.groups_blocking_trim(stored, keep, stalled)
            for name in stored:
                stream.group(name).blocks_trimming |= name in blocking
                self._add_backlog(
                    stream.group(name), key, state, state.groups.get(name, _NOT_IN_REDIS)
                )

    def _stored_name(self, name: str) -> str:
        group = registry.find_group(self.stream.name, name)
        return group.stored_name if group else name

    def _cursors_of(self, key: StreamKey) -> list[PartitionCursor]:
        return [cursor for cursor in self.cursors if cursor.partition == key.partition]

    def _inspect(self, key: StreamKey) -> KeyState:
        def look() -> KeyState:
            return key.inspect([a for cursor in self._cursors_of(key) for a in anchors_of(cursor)])

        if (state := look()).intact:
            return state
        for cursor in self._cursors_of(key):  # It may have moved on, and its entries been trimmed.
            cursor.refresh_from_db(using=cursor.alias)
        return look()

    def _add_standing(
        self, key: StreamKey, state: KeyState, progress: Progress, owners: dict[str, Owner]
    ) -> None:
        for group in self.groups:
            status, alias = self.stream.group(group.stored_name), group.options.using
            at, row = state.groups.get(group.stored_name), progress.checkpoint(group, key.partition)
            self.stream.is_lost |= at is None and bool(row and row.term)
            self.stream.had_entries |= bool(row and row.through)
            owners[alias] = owners.get(alias) or identity.owner_of(alias)
            note = state.note_of(group.stored_name)
            try:
                require_own(key.broker, group, note, owners[alias])
                status.behind |= is_behind(note, row, owners[alias].token)
            except GroupRefused as refusal:
                status.refusal = str(refusal)

    def _add_backlog(
        self, group: GroupStatus, key: StreamKey, state: KeyState, at: GroupState
    ) -> None:
        group.pending = (group.pending or 0) + at.pending
        if at.oldest_pending:
            group.waits_since(id_instant(at.oldest_pending))
            _add_age(group, key, at.oldest_pending, at.oldest_pending)
        unread, is_estimate = count_unread(key, state, at)
        group.backlog_is_estimate |= is_estimate
        if unread:
            _add_age(group, key, f"({at.last_delivered}", "+")
        if not state.intact or group.behind:
            after = to_position(at.last_delivered)
            cursors = self._cursors_of(key)
            owed = (
                _owed(group, c, after if group.behind else max(after, c.acked_through))
                for c in cursors
            )
            unread = max(unread, sum(owed))
        group.backlog = (group.backlog or 0) + unread


def _owed(group: GroupStatus, cursor: PartitionCursor, after: int) -> int:
    rows = sent_rows(cursor.alias, cursor.stream, cursor.partition).filter(position__gt=after)
    for time in rows.values_list("time", flat=True)[:1]:
        group.waits_since(clock.to_instant(time))
    return paging.count(rows, "position")


def _add_age(group: GroupStatus, key: StreamKey, start: str, end: str) -> None:
    """A resent entry is new, but its event is not."""
    for entry in key.entries(start, end, count=1):
        group.waits_since(id_instant(entry.id))
        with suppress(InvalidEvent):
            group.waits_since(codec.decode(registry.options_of(group.stream), entry).time)


def count_unread(key: StreamKey, state: KeyState, at: GroupState) -> tuple[int, bool]:
    """With whether that is an estimate."""
    if not state.first_id or id_order(at.last_delivered) >= id_order(state.last_id):
        return 0, False
    # Redis's own `lag` is wrong after trimming, so count the shorter side of the group.
    if id_order(at.last_delivered) < id_order(state.first_id):
        return state.length, False
    unread = key.count_between(f"({at.last_delivered}", state.last_id, COUNTED_EXACTLY)
    if unread < COUNTED_EXACTLY:
        return unread, False
    read = key.count_between("-", at.last_delivered, COUNTED_EXACTLY)
    if read < COUNTED_EXACTLY:
        return state.length - read, False
    return max(unread, min(at.lag or 0, state.length - read)), True
