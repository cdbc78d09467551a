"""Look up dedup rows, and the statements behind the key queue."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from django.db import connections

from streams_app.db.dialect import PROCESSED
from streams_app.db.dialects import dialect_of
from streams_app.db.statements import execute_hot, fetch_hot, insert_rows, marks, numbers
from streams_app.models import FailedEvent

FAILED = FailedEvent._meta.db_table
_SUSPECT = "(crashes > 0 OR run <> '')"
_QUEUES_PER_STATEMENT = 400


class Due(NamedTuple):
    id: int
    wait: int
    """Microseconds until it is due."""
    suspect: bool


class Queued(NamedTuple):
    """What decides whether a row may be claimed."""

    id: int
    state: str
    wait: int | None
    suspect: bool
    attempts: int
    owner: str
    partition: int
    entry_id: str
    size: int


def select_processed(alias: str, business_hashes: Iterable[int]) -> list[Any]:
    connection = connections[alias]
    columns = "business_hash scope_hash data_hash event_id type stream group"
    sql = f"SELECT {dialect_of(connection).columns(columns)} FROM {PROCESSED} "
    return fetch_hot(connection, f"{sql} WHERE business_hash IN ({numbers(business_hashes)})")


def has_stored_events(alias: str, stream: str, group: str) -> bool:
    connection = connections[alias]
    column = dialect_of(connection).columns("group")
    sql = f"SELECT 1 FROM {FAILED} WHERE stream = %s AND {column} = %s ORDER BY due_at, id LIMIT 1"
    return bool(fetch_hot(connection, sql, (stream, group)))


def select_stored(
    alias: str, identities: Sequence[str], queues: Collection[int]
) -> tuple[set[str], set[int]]:
    """Which of these events already have a row, and which of these queues have any."""
    connection = connections[alias]
    known: set[str] = set()
    empty = set(queues)
    # One queue can hold any number of rows, so read a page at a time and drop the queues seen.
    while True:
        limit = len(empty) + 100
        sql = (
            f"SELECT * FROM (SELECT '' AS identity, line FROM {FAILED} "
            f"WHERE line IN ({numbers(empty)}) ORDER BY line LIMIT {limit}) AS occupied"
        )
        if identities:
            sql += (
                f" UNION ALL SELECT identity, NULL FROM {FAILED} "
                f"WHERE identity IN ({marks(len(identities))})"
            )
        rows = fetch_hot(connection, sql, identities)
        known.update(identity for identity, queue in rows if queue is None)
        occupied = [queue for _, queue in rows if queue is not None]
        empty.difference_update(occupied)
        if len(occupied) < limit or not empty:
            return known, set(queues) - empty
        identities = ()


def insert_stored(alias: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Each row has the same columns. Its `due_at` comes last, as a flag for now or NULL."""
    connection = connections[alias]
    dialect, names = dialect_of(connection), list(rows[0])
    one_row = f"({marks(len(names) - 1)}, CASE WHEN %s THEN {dialect.now} END)"
    template = f"INSERT INTO {FAILED} ({dialect.columns(' '.join(names))}) VALUES {{}}"
    insert_rows(connection, template, [tuple(row.values()) for row in rows], one_row)


def delete_stored(alias: str, ids: Iterable[int], version: int) -> int:
    sql = f"DELETE FROM {FAILED} WHERE id IN ({numbers(ids)}) AND version = {version:d}"
    return execute_hot(connections[alias], sql)


def select_due(
    alias: str, stream: str, group: str, limit: int, *, suspect: bool | None = None
) -> list[Due]:
    """The group's rows that come due first: all, or only those that are or are not suspects."""
    connection = connections[alias]
    dialect = dialect_of(connection)
    only = {None: "", True: f"AND {_SUSPECT}", False: f"AND NOT {_SUSPECT}"}[suspect]
    sql = (
        f"SELECT id, due_at - {dialect.now}, {_SUSPECT} FROM {FAILED} "
        f"WHERE stream = %s AND {dialect.columns('group')} = %s AND due_at >= 0 {only} "
        f"ORDER BY due_at, id LIMIT {limit:d}"
    )
    return list(map(Due._make, fetch_hot(connection, sql, (stream, group))))


def _in_queue(queue: object) -> str:
    # With `=`, PostgreSQL may walk the primary key instead, through every other queue's rows.
    return f"FROM {FAILED} WHERE line >= {queue} AND line <= {queue} ORDER BY line, id"


def select_queue(alias: str, queue: int, limit: int) -> list[Queued]:
    connection = connections[alias]
    dialect = dialect_of(connection)
    size = f"{dialect.byte_length}(fields) + {dialect.byte_length}(edited_fields)"
    sql = (
        f"SELECT id, state, due_at - {dialect.now}, {_SUSPECT}, attempts, owner, "
        f"{dialect.columns('partition')}, entry_id, {size} {_in_queue(queue)} LIMIT {limit:d}"
    )
    return list(map(Queued._make, fetch_hot(connection, sql)))


def select_first_behind(alias: str, queues: Sequence[int]) -> list[int]:
    """The IDs of those queues' first rows that wait and are not yet due at any time."""
    found = []
    for start in range(0, len(queues), _QUEUES_PER_STATEMENT):
        chunk = queues[start : start + _QUEUES_PER_STATEMENT]
        wanted = " UNION ALL ".join(f"SELECT {queue:d} AS queue" for queue in chunk)
        first = "CASE WHEN state = 'waiting' AND due_at IS NULL THEN id END"
        sql = f"SELECT (SELECT {first} {_in_queue('w.queue')} LIMIT 1) FROM ({wanted}) AS w"
        found += [row_id for (row_id,) in fetch_hot(connections[alias], sql) if row_id]
    return found


def select_stranded(alias: str, stream: str, group: str, limit: int) -> list[int]:
    """As `select_first_behind`, for all of a group's queues."""
    connection = connections[alias]
    sql = (
        f"SELECT id FROM {FAILED} AS behind WHERE stream = %s "
        f"AND {dialect_of(connection).columns('group')} = %s AND due_at IS NULL "
        f"AND state = 'waiting' AND id = (SELECT id {_in_queue('behind.line')} LIMIT 1) "
        f"LIMIT {limit:d}"
    )
    return [row_id for (row_id,) in fetch_hot(connection, sql, (stream, group))]
