"""Bring a Redis group and its database into agreement: create it, take it over, or rewind it."""

import logging

from streams_app.broker import Broker, KeyState, StreamKey, presence
from streams_app.conf import get_settings
from streams_app.consumer.outboxes import Outboxes
from streams_app.core import clock
from streams_app.core.declarations import Group
from streams_app.core.entries import position_at
from streams_app.core.notes import Note, Owner
from streams_app.db import checkpoints, counters, identity
from streams_app.db.catalog import group_identity
from streams_app.db.transactions import guarded_transaction
from streams_app.errors import GroupInUse, GroupRefused
from streams_app.models import Checkpoint
from streams_app.outbox.cursor import anchors_of, unsent_rows
from streams_app.outbox.progress import is_behind

logger = logging.getLogger("streams_app")

CLOCK_SKEW = 3600


def remedy(group: Group) -> str:
    return (
        "If this is another environment, such as staging, give it its own STREAMS['KEY_PREFIX']. "
        "If this database replaces the other for good, run "
        f"`manage.py stream_group adopt {group.stream.name} {group.name}`."
    )


def require_own(broker: Broker, group: Group, note: Note | None, owner: Owner) -> None:
    if note is None:  # As release 0.1.0 left it.
        return
    if not owner.is_same_database(note.owner):
        raise GroupRefused(f"In Redis, group {group} belongs to another database. {remedy(group)}")
    if owner.server != note.owner.server and presence.is_alive(broker, note.owner):
        raise GroupInUse(
            f"Workers of another copy of this database are serving group {group}. {remedy(group)}"
        )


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
            while (found := self._try(key, owner, adopt)) is None:
                continue
            news |= found
        for outcome in news:
            counters.add(*self.group.stored_as, outcome)
        return owner

    def _try(self, key: StreamKey, owner: Owner, adopt: bool) -> set[str] | None:
        """Return what there is to count, or None if another worker was quicker."""
        group, state = self.group, key.inspect()
        at = state.groups.get(group.stored_name)
        note = state.note_of(group.stored_name)
        row = checkpoints.rows_of(group).filter(partition=key.partition).first()
        is_ours = note is not None and owner.is_same_database(note.owner)
        # If our own address led to that server before, this is a restart or a failover.
        if not adopt and not (note and is_ours and note.owner == self.last_owner):
            require_own(self.broker, group, note, owner)
        behind = is_behind(note, row, owner.token) or (note is not None and not is_ours)
        if note and not behind and note.owner.server == owner.server:
            return set()
        served_before = row is not None
        row = row or self._first_checkpoint(key, state, trust_position=not is_ours)
        start = None
        if at is None:
            start = self._start_of_lost_group(row) if served_before else 0
        elif behind and row.through < at.acknowledged:
            start = row.through
        if not key.begin_term(group.stored_name, at, Note.for_new_term(owner, row.number), start):
            return None
        if at is None:
            logger.info("Created group %s on %s", group.name, key.name)
            return {"group_lost"} if served_before and row.number else set()
        if behind and not adopt:
            text = "The database has gone back in time, so group %s reads %s again from there"
            logger.warning(text, group.name, key.name)
            return {"rewind"}
        return set()

    def _start_of_lost_group(self, row: Checkpoint) -> int:
        """As early as dedup would absorb. After a failover, IDs may be lower than they were."""
        return min(row.through, position_at(clock.ago(get_settings().shortest_memory - CLOCK_SKEW)))

    def _first_checkpoint(
        self, key: StreamKey, state: KeyState, *, trust_position: bool
    ) -> Checkpoint:
        """A group is owed what it has yet to read, and all that an outbox has yet to confirm."""
        at = state.groups.get(self.group.stored_name)
        position = at.acknowledged if at and trust_position else 0
        passed, owed = [state.head - 1, position], []
        for alias, cursor in self.outboxes.cursors(key.partition):
            passed.append(0 if state.length else cursor.mark)
            anchors = anchors_of(cursor)
            owed += [anchor.position - 1 for anchor in anchors]
            # Entries may have been trimmed whose rows have since moved, or were never recorded.
            is_unsettled = anchors or unsent_rows(alias, cursor.stream).exists()
            if cursor.has_displaced or (is_unsettled and position < state.head):
                owed.append(cursor.mark)
        through = min([max(passed), *owed])
        new = Checkpoint(
            group_identity=group_identity(*self.group.stored_as),
            partition=key.partition,
            through=through,
            began_after=through,
        )
        rows = checkpoints.rows_of(self.group)
        with guarded_transaction(rows.db):
            rows.bulk_create([new], ignore_conflicts=True)
        return rows.get(partition=key.partition)
