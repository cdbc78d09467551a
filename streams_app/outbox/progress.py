"""How far a stream's groups have really come. Redis may have acknowledged what a database lost."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from streams_app.broker import GroupState, KeyState, StreamKey
from streams_app.core.declarations import Group
from streams_app.core.entries import to_entry_id
from streams_app.core.notes import RedisCheckpoint
from streams_app.db import catalog, identity
from streams_app.db.checkpoints import CheckpointRow
from streams_app.models import Checkpoint

Row = Checkpoint | CheckpointRow


def is_behind(note: RedisCheckpoint | None, row: Row | None, token: str) -> bool:
    """Whether the database has gone back since Redis noted its checkpoint."""
    return note is not None and (
        row is None or note.owner.token != token or note.number > row.number
    )


def needs_rewind(note: RedisCheckpoint | None, row: Row | None, token: str) -> bool:
    """Whether Redis's position may rest on outcomes that this database does not have.

    Numbers of different terms say nothing: Redis may have lost the rewind that began ours.
    """
    return is_behind(note, row, token) or bool(note and row and note.term != row.term)


def learn_groups(stream: str, keys: Mapping[StreamKey, KeyState]) -> set[str]:
    """Record the groups that other services have created, and return all that are known."""
    known = catalog.known_groups(stream)
    for key, state in keys.items():
        if state.groups.keys() - known:
            # Look again, or a group that was retired since `state` was read would come back.
            seen = key.inspect().groups.keys() - known
            catalog.record_seen_groups(stream, seen)
            known |= seen
    return known


class Progress:
    """Make this after reading Redis. A checkpoint commits before Redis hears of it."""

    def __init__(self, groups: Iterable[Group], partitions: Collection[int]) -> None:
        self.groups = list(groups)
        self._tokens = {a: identity.token_of(a) for a in {g.options.using for g in self.groups}}
        self._rows: dict[tuple[Group, int], Checkpoint] = {}
        for alias in self._tokens:
            own = {
                catalog.group_identity(*g.stored_as): g
                for g in self.groups
                if g.options.using == alias
            }
            rows = Checkpoint.objects.using(alias).filter(
                group_identity__in=own, partition__in=partitions
            )
            self._rows |= {(own[row.group_identity], row.partition): row for row in rows}

    def checkpoint(self, group: Group, partition: int) -> Checkpoint | None:
        return self._rows.get((group, partition))

    def needs_rewind(self, group: Group, partition: int, state: KeyState) -> bool:
        note, token = state.note_of(group.stored_name), self._tokens[group.options.using]
        return needs_rewind(note, self.checkpoint(group, partition), token)

    def corrected(
        self, partition: int, state: KeyState, own: Iterable[Group] | None = None
    ) -> KeyState:
        """Each of its `own` groups that is yet to be rewound is put where its database is."""
        groups = dict(state.groups)
        for group in self.groups if own is None else own:
            if self.needs_rewind(group, partition, state):
                row = self.checkpoint(group, partition)
                groups[group.stored_name] = GroupState(
                    to_entry_id(row.through if row else 0), 0, None, None
                )
        return replace(state, groups=groups)
