"""Bring a Redis group and its database into agreement: create it, take it over, or rewind it."""

import logging

from streams_app.broker import Broker, KeyState, StreamKey, presence
from streams_app.conf import get_settings
from streams_app.consumer.outboxes import Outboxes
from streams_app.consumer.stream import gaps, laptop
from streams_app.core import clock
from streams_app.core.declarations import Group
from streams_app.core.entries import position_at
from streams_app.core.notes import Owner, RedisCheckpoint
from streams_app.db import catalog, checkpoints, counters, identity
from streams_app.db.clock import session_now
from streams_app.db.transactions import guarded_transaction
from streams_app.errors import GroupInUse, GroupRefused
from streams_app.models import Checkpoint
from streams_app.outbox.cursor import anchors_of, earlier_layouts_end, unsent_rows
from streams_app.outbox.progress import Row, is_behind, needs_rewind

logger = logging.getLogger("streams_app")

CLOCK_SKEW = 3600
_TERM_GAP = 1_000_000


def remedy(group: Group) -> str:
    return (
        "If this is another environment, such as staging, give it its own STREAMS['KEY_PREFIX']. "
        "If this database replaces the other for good, run "
        f"`manage.py stream_group adopt {group.stream.name} {group.name}`."
    )


def require_own(broker: Broker, group: Group, note: RedisCheckpoint | None, owner: Owner) -> None:
    if note is None:  # As release 0.1.0 left it.
        return
    if not owner.is_same_database(note.owner):
        raise GroupRefused(f"In Redis, group {group} belongs to another database. {remedy(group)}")
    if owner.server != note.owner.server and presence.is_alive(broker, note.owner):
        raise GroupInUse(
            f"Workers of another copy of this database are serving group {group}. {remedy(group)}"
        )


def agrees(note: RedisCheckpoint | None, row: Row | None, owner: Owner) -> bool:
    return note is not None and note.owner == owner and not needs_rewind(note, row, owner.token)


class Ownership:
    def __init__(self, group: Group, broker: Broker, outboxes: Outboxes) -> None:
        self.group = group
        self.broker = broker
        self.outboxes = outboxes
        self.last_owner: Owner | None = None
        """As the note named it when this consumer last served the group."""

    def settle(self, partitions: list[int], *, adopt: bool = False) -> Owner:
        """Begin a new term wherever one is needed. Raise `GroupRefused`, unless told to `adopt`."""
        owner = identity.owner_of(self.group.options.using)
        self.outboxes.forget()
        news: set[str] = set()
        for partition in partitions:
            key = StreamKey(self.broker, self.group.stream.name, partition)
            if not adopt:
                laptop.clear_leftovers(key, self.group, owner, self.last_owner)
            while not self._agrees(key, owner):
                with guarded_transaction(self.group.options.using):
                    news.update(self._begin_term(key, owner, adopt))
        for outcome in news:
            counters.add(*self.group.stored_as, outcome)
        return owner

    def _agrees(self, key: StreamKey, owner: Owner) -> bool:
        note = key.inspect().note_of(self.group.stored_name)
        return agrees(
            note, checkpoints.rows_of(self.group).filter(partition=key.partition).first(), owner
        )

    def _begin_term(self, key: StreamKey, owner: Owner, adopt: bool) -> list[str]:
        """Return what there is to count. The row's lock keeps other workers from doing the same."""
        group, rows = self.group, checkpoints.rows_of(self.group).filter(partition=key.partition)
        if not rows.exists():
            self._create_checkpoint(key, owner)
        row, state = rows.select_for_update().get(), key.inspect()
        at, note = state.groups.get(group.stored_name), state.note_of(group.stored_name)
        if agrees(note, row, owner):
            return []
        is_foreign = note is not None and not owner.is_same_database(note.owner)
        # If our own address led to that server before, this is a restart or a failover.
        if not adopt and (is_foreign or (note and note.owner != self.last_owner)):
            require_own(self.broker, group, note, owner)
        start, behind = None, is_foreign or is_behind(note, row, owner.token)
        if at is None:
            start = self._start_of_lost_group(row) if row.term else 0
            start = max(start, self._end_of_untrimmed(row, state))
        elif behind or needs_rewind(note, row, owner.token):
            start = min(row.through, at.acknowledged)
        # Far above every number so far, so that any other copy of the database is now behind.
        term = max(
            session_now(group.options.using),
            row.number + _TERM_GAP,
            (note.number if note else 0) + _TERM_GAP,
        )
        # Redis comes first. After a crash between the two, the group is only rewound once more.
        if not key.begin_term(group.stored_name, at, RedisCheckpoint(owner, term, term), start):
            return []
        rows.update(term=term, number=term)
        if at is None:
            logger.info("Created group %s on %s", group.name, key.name)
            return [counters.LOST] if row.term else []
        if behind and not adopt:
            text = "The database has gone back in time, so group %s reads %s again from there"
            logger.warning(text, group.name, key.name)
            return [counters.REWOUND]
        return []

    def _start_of_lost_group(self, row: Checkpoint) -> int:
        """As early as dedup would absorb. After a failover, IDs may be lower than they were."""
        return min(row.through, position_at(clock.ago(get_settings().shortest_memory - CLOCK_SKEW)))

    def _end_of_untrimmed(self, row: Checkpoint, state: KeyState) -> int:
        """A rollback can bring back what was trimmed before the group began. It would run late."""
        confirmed = (cursor.acked_through for _, cursor in self.outboxes.cursors(row.partition))
        end = min(row.began_after, max(confirmed, default=0))
        return end if state.length and state.head <= end else 0

    def _create_checkpoint(self, key: StreamKey, owner: Owner) -> None:
        """A group is owed what it has yet to read, and all that an outbox has yet to confirm."""
        state = key.inspect()
        at = state.groups.get(self.group.stored_name)
        # A note of our own means that the database has lost this row, and all that came after.
        has_lost_it = at and at.note and owner.is_same_database(at.note.owner)
        position = at.acknowledged if at and not has_lost_it else 0
        passed, owed = [state.head - 1, position], list[int]()
        record = catalog.group_record(*self.group.stored_as).first()
        # An outbox on another database still has what the group had done before a restore.
        if record and record.registered_at and (has_lost_it or not at):
            owed.append(position_at(clock.to_instant(record.registered_at)))
        for alias, cursor in self.outboxes.cursors(key.partition):
            passed.append(earlier_layouts_end(cursor) if state.length else cursor.acked_through)
            anchors = anchors_of(cursor)
            owed += [anchor.position - 1 for anchor in anchors]
            owed += [lost - 1 for lost, _, _ in gaps.displaced_rows(cursor, max(passed))]
            # Entries may have been trimmed whose rows have since moved, or were never recorded.
            is_unsettled = anchors or unsent_rows(alias, cursor.stream).exists()
            if cursor.has_displaced or (is_unsettled and position < state.head):
                owed.append(cursor.acked_through)
        through = min([max(passed), *owed])
        new = Checkpoint(
            group_identity=catalog.group_identity(*self.group.stored_as),
            partition=key.partition,
            through=through,
            began_after=through,
        )
        checkpoints.rows_of(self.group).bulk_create([new], ignore_conflicts=True)
