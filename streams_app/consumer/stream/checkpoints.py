"""The checkpoint behind each XACK.

It commits in the group's database after the outcomes, and is noted in Redis with the XACK. If Redis
has a higher one than the database, the database has gone back in time. If it has one of an earlier
term, Redis has, and may have lost a rewind.
"""

from collections.abc import Collection, Mapping, Sequence

from streams_app.broker import GroupReader
from streams_app.broker.groups import Summary
from streams_app.consumer.outboxes import Outboxes
from streams_app.consumer.stream.ownership import Ownership, agrees
from streams_app.core.declarations import Group
from streams_app.core.notes import Owner, RedisCheckpoint
from streams_app.db import checkpoints
from streams_app.db.checkpoints import CheckpointRow
from streams_app.db.identity import short_hash
from streams_app.errors import GroupChanged


class Checkpoints:
    def __init__(self, group: Group, reader: GroupReader, outboxes: Outboxes) -> None:
        self.group = group
        self.alias = group.options.using
        self.reader = reader
        self.ownership = Ownership(group, reader.broker, outboxes)
        self._known: dict[int, tuple[RedisCheckpoint, CheckpointRow]] = {}
        # For each partition, how far it is done, and the checkpoint that this rests on.
        self._unsaved: dict[int, tuple[int, int]] = {}

    def forget(self) -> None:
        self._known, self._unsaved = {}, {}

    def through(self, partition: int) -> int:
        return self._known[partition][1].through

    def _disagreeing(self, notes: Mapping[int, RedisCheckpoint | None]) -> list[int]:
        """Redis was read first, so a higher checkpoint there is no race."""
        rows, found = checkpoints.read(self.group, notes), []
        for partition, note in notes.items():
            row, known = rows.get(partition), self._known.get(partition)
            if (
                note
                and row
                and known
                and (row.term, row.server) == (known[1].term, known[1].server)
                and agrees(note, row, known[0].owner)
            ):
                self._known[partition] = (note, row)
            else:
                found.append(partition)
        return found

    def verify(self, summaries: Mapping[int, Summary]) -> None:
        """Before anything runs. Raise unless the entries were read in the present term."""
        if self._disagreeing({partition: s.note for partition, s in summaries.items()}):
            raise GroupChanged

    def _notes(self) -> dict[int, RedisCheckpoint | None]:
        return {partition: self.reader.summary(partition).note for partition in self.reader.keys}

    def watch(self) -> None:
        """With nothing to read, nothing else would notice a restore."""
        if self._disagreeing(self._notes()):
            raise GroupChanged

    def owner(self) -> Owner | None:
        """While the group is being served."""
        return self.ownership.last_owner if self._known else None

    def is_established(self) -> bool:
        return self._known.keys() == self.reader.keys.keys()

    def establish(self) -> None:
        """Before anything is read. Raise `GroupRefused` if the group is another database's."""
        self.forget()
        owner = self.ownership.settle(list(self.reader.keys))
        notes = self._notes()
        rows, known = checkpoints.read(self.group, notes), {}
        for partition, note in notes.items():
            row = rows.get(partition)
            if not (
                note and row and agrees(note, row, owner._replace(server=short_hash(row.server)))
            ):
                raise GroupChanged
            known[partition], self.ownership.last_owner = (note, row), note.owner
        self._known = known

    def commit(self, partitions: Collection[int]) -> dict[int, RedisCheckpoint]:
        """Call this after their outcomes have committed. Return what to acknowledge them with."""
        known, rows = dict(self._known), []
        for partition in partitions:
            if partition not in known:
                raise GroupChanged
            row = known[partition][1]
            number, through = self._unsaved.get(partition, (0, 0))
            rows.append(row._replace(number=max(row.number, number), through=through))
        if (raised := checkpoints.commit(self.alias, rows)) is None:
            raise GroupChanged
        for partition in partitions:
            self._unsaved.pop(partition, None)
        return {n: known[n][0]._replace(number=row.number) for n, row in raised.items()}

    def acknowledge(
        self, reader: GroupReader, partition: int, ids: Sequence[str], note: RedisCheckpoint
    ) -> None:
        done = reader.acknowledge(partition, ids, note)
        if (known := self._known.get(partition)) and known[0].term == note.term:
            self._unsaved[partition] = done

    def note_done(self, positions: Mapping[int, int]) -> None:
        """For events that got their outcomes with no entry to acknowledge."""
        self._unsaved |= {partition: (0, through) for partition, through in positions.items()}

    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def save_progress(self) -> None:
        """Each checkpoint records how far the XACK before it had come. This records the last."""
        if partitions := list(self._unsaved):
            self.commit(partitions)
