"""Look up dedup rows, and the statements behind the key queue."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper as Connection

from streams_app.db.dialect import PROCESSED, DedupRow, Dialect
from streams_app.db.dialects import dialect_of
from streams_app.db.statements import fetch_hot, marks, numbers
from streams_app.models import CompactedEvent, StoredEvent
from streams_app.models.inbox import PHASE_SQL, Phase

STORED, COMPACTED = StoredEvent._meta.db_table, CompactedEvent._meta.db_table
_SUSPECT = "(crashes > 0 OR run <> '')"
_IN_QUEUE_ORDER = "ORDER BY line, place, id"
_QUEUES_PER_STATEMENT = 400
_SHORT_QUEUE = 8


class Due(NamedTuple):
    id: int
    wait: int
    """Microseconds until it is due."""
    suspect: bool
    turn: int
    """-1 for a row from before there were turns."""


class Processed(NamedTuple):
    """When a dedup row was written. Those of one batch have the same time, and IDs in any order."""

    id: int
    processed_at: int
    attempt: int


class Queued(NamedTuple):
    """What decides whether a row may be claimed."""

    queue: int
    id: int
    phase: str
    wait: int | None
    suspect: bool
    retries_alone: bool
    copy_of: str
    partition: int
    entry_id: str
    type: str
    unless_overtaken: bool | None
    requeued: str | None
    tenant: str
    size: int

    @property
    def checks_order(self) -> bool:
        return bool(self.unless_overtaken or self.requeued)

    @property
    def leads_alone(self) -> bool:
        return bool(self.retries_alone or self.suspect or self.checks_order)

    @property
    def only_waits_its_turn(self) -> bool:
        is_due = self.wait is not None and self.wait <= 0
        return not self.leads_alone and (is_due or self.phase == Phase.QUEUED)


def select_processed(alias: str, business_hashes: set[int], *, compacted: bool) -> list[Any]:
    if not business_hashes:
        return []
    dialect = dialect_of(connection := connections[alias])
    columns = dialect.columns("business_hash scope_hash data_hash type stream group")
    columns += ", COALESCE(tenant, '') AS tenant, COALESCE(version, 1) AS version"
    rest = f"'' AS event_id FROM {COMPACTED}" if compacted else f"event_id FROM {PROCESSED}"
    sql = dialect.look_up(f"SELECT {columns}, {rest} WHERE", "business_hash", business_hashes)
    return fetch_hot(connection, sql)


def has_dedup_row(alias: str, row: DedupRow) -> bool:
    same = f"business_hash = {row.business_hash:d} AND scope_hash = {row.scope_hash:d}"
    return bool(fetch_hot(connections[alias], f"SELECT 1 FROM {PROCESSED} WHERE {same}"))


def select_applied_events(
    alias: str, stream: str, group: str, business_hashes: set[int]
) -> dict[str, Processed]:
    """By event ID, the group's dedup rows with one of these business IDs."""
    if not business_hashes:
        return {}
    dialect = dialect_of(connection := connections[alias])
    select = f"SELECT event_id, {', '.join(Processed._fields)}, stream, {dialect.columns('group')} "
    sql = dialect.look_up(f"{select} FROM {PROCESSED} WHERE", "business_hash", business_hashes)
    found = fetch_hot(connection, sql)
    return {row[0]: Processed._make(row[1:-2]) for row in found if row[-2:] == (stream, group)}


def has_stored_events(alias: str, stream: str, group: str) -> bool:
    dialect = dialect_of(connection := connections[alias])
    column = dialect.columns("group")
    sql = f"SELECT 1 FROM {STORED} WHERE stream = %s AND {column} = %s ORDER BY due_at, id LIMIT 1"
    return bool(dialect.fetch_often(connection, sql, (stream, group)))


def select_stored(alias: str, identities: Sequence[str]) -> dict[str, str]:
    """The state of each that has a row."""
    sql = f"SELECT identity, state FROM {STORED} WHERE identity IN ({marks(len(identities))})"
    return dict(fetch_hot(connections[alias], sql, identities))


def insert_stored(alias: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Each row has the same fields."""
    names = [str(StoredEvent._meta.get_field(name).column) for name in rows[0]]  # type: ignore[union-attr]
    dialect = dialect_of(connection := connections[alias])
    dialect.insert(connection, STORED, " ".join(names), [tuple(row.values()) for row in rows])


def select_due(
    alias: str,
    stream: str,
    group: str,
    limit: int,
    suspect: bool | None,
    snoozed_before: int | None,
) -> list[Due]:
    """The group's rows that come due first: all, or only those that are or are not suspects.

    A row whose claim has expired is a suspect, and is due.
    """
    connection = connections[alias]
    dialect = dialect_of(connection)
    only = {None: "", True: f"AND {_SUSPECT}", False: f"AND NOT {_SUSPECT}"}[suspect]
    if snoozed_before is not None:
        only += f" AND (COALESCE(waits_for, '') <> 'snooze' OR updated_at < {snoozed_before:d})"
    column = dialect.columns("group")
    scheduled = (
        f"SELECT id, due_at - {dialect.now} AS wait, {_SUSPECT} AS suspect, "
        f"COALESCE(turn, -1) AS turn FROM {STORED} "
        f"WHERE stream = %s AND {column} = %s AND due_at >= 0 {only} "
        f"ORDER BY due_at, id LIMIT {limit:d}"
    )
    if suspect is False:
        return list(map(Due._make, fetch_hot(connection, scheduled, (stream, group))))
    # The CASE keeps this on the index of claims.
    expired = (
        f"SELECT id, claim_expires_at - {dialect.now} AS wait, 1 = 1 AS suspect, 0 AS turn "
        f"FROM {STORED} WHERE claim_expires_at <= {dialect.now} "
        f"AND CASE WHEN stream = %s AND {column} = %s THEN 1 END = 1 "
        f"ORDER BY claim_expires_at LIMIT {limit:d}"
    )
    sql = f"SELECT * FROM ({scheduled}) AS scheduled UNION ALL SELECT * FROM ({expired}) AS expired"
    found = map(Due._make, fetch_hot(connection, sql, (stream, group) * 2))
    return sorted(found, key=lambda row: (row.wait, row.id))


def select_due_by_turn(alias: str, stream: str, group: str, turns: range, limit: int) -> list[Due]:
    """The first rows of these turns that are due and not suspects, turn by turn."""
    dialect = dialect_of(connection := connections[alias])
    sql = (
        f"SELECT id, turn FROM {STORED} WHERE stream = %s AND {dialect.columns('group')} = %s "
        f"AND turn >= {turns.start:d} AND turn < {turns.stop:d} AND due_at IS NOT NULL "
        # The sum keeps this off the index of due times.
        f"AND due_at + 0 <= {dialect.now} AND NOT {_SUSPECT} ORDER BY turn, due_at LIMIT {limit:d}"
    )
    return [Due(id_, 0, False, turn) for id_, turn in fetch_hot(connection, sql, (stream, group))]


def groups_with_waiting_rows(alias: str) -> Iterator[tuple[str, str]]:
    """It skips through an index, so its cost does not grow with the rows or the idle groups."""
    rows = StoredEvent.objects.using(alias).filter(state=StoredEvent.State.WAITING)
    names = rows.order_by("stream", "group").values_list("stream", "group")
    found = names.first()
    while found:
        yield found
        in_stream = names.filter(stream=found[0], group__gt=found[1])
        found = in_stream.first() or names.filter(stream__gt=found[0]).first()


def _from_queue(connection: Connection, queue: object, limit: int) -> str:
    """This can run on into other queues."""
    seek = dialect_of(connection).seek
    return f"FROM {STORED} WHERE line {seek} {queue} {_IN_QUEUE_ORDER} LIMIT {limit:d}"


def _queued_columns(dialect: Dialect) -> str:
    size = f"{dialect.byte_length}(fields) + {dialect.byte_length}(edited_fields)"
    retries_alone = "(attempts > 0 AND NOT COALESCE(asked_to_retry, FALSE))"
    return (
        f"line, id, {PHASE_SQL}, due_at - {dialect.now}, {_SUSPECT}, {retries_alone}, owner, "
        f"{dialect.columns('partition entry_id type unless_overtaken requeued')}, "
        f"COALESCE(tenant, ''), {size}"
    )


def select_next(alias: str, row: StoredEvent) -> Queued | None:
    connection = connections[alias]
    sql = f"SELECT {_queued_columns(dialect_of(connection))} FROM {STORED} "
    sql += f"WHERE line = {row.queue:d} AND (place, id) > ({row.place:d}, {row.id:d}) "
    found = fetch_hot(connection, f"{sql} {_IN_QUEUE_ORDER} LIMIT 1")
    return next(map(Queued._make, found), None)


def select_queue(alias: str, queue: int, limit: int) -> list[Queued]:
    connection = connections[alias]
    columns = _queued_columns(dialect_of(connection))
    # Most queues are short, so look before reading far.
    for count in (min(limit, _SHORT_QUEUE), limit):
        found = fetch_hot(connection, f"SELECT {columns} {_from_queue(connection, queue, count)}")
        rows = [Queued._make(row) for row in found if row[0] == queue]
        if len(rows) < count or count == limit:
            break
    return rows


def select_fronts(alias: str, queues: Sequence[int]) -> dict[int, Queued]:
    """The first row of each queue."""
    if not (ids := _of_first_rows(alias, queues, "id").values()):
        return {}
    dialect = dialect_of(connection := connections[alias])
    sql = dialect.look_up(f"SELECT {_queued_columns(dialect)} FROM {STORED} WHERE", "id", ids)
    return {row[0]: Queued._make(row) for row in fetch_hot(connection, sql)}


def select_occupied(alias: str, queues: Sequence[int]) -> dict[int, int]:
    """For each queue with rows, the ID of its first if that needs to be made due, or else 0."""
    return _of_first_rows(alias, queues, f"CASE WHEN {PHASE_SQL} = 'queued' THEN id ELSE 0 END")


def _of_first_rows(alias: str, queues: Sequence[int], value: str) -> dict[int, int]:
    connection, found = connections[alias], dict[int, int]()
    first = f"CASE WHEN line = listed.n THEN {value} END"
    for start in range(0, len(queues), _QUEUES_PER_STATEMENT):
        listed = dialect_of(connection).table_of(queues[start : start + _QUEUES_PER_STATEMENT])
        front = _from_queue(connection, "listed.n", 1)
        sql = f"SELECT listed.n, (SELECT {first} {front}) FROM {listed}"
        found.update(row for row in fetch_hot(connection, sql) if row[1] is not None)
    return found


def select_stranded(alias: str, ids: Sequence[int]) -> list[int]:
    """Those of these rows that are first in their queues, and still need to be made due."""
    connection = connections[alias]
    front = _from_queue(connection, "behind.line", 1)
    sql = f"SELECT id FROM {STORED} AS behind WHERE id IN ({numbers(ids)}) "
    sql += f"AND {PHASE_SQL} = 'queued' AND id = (SELECT id {front})"
    return [row_id for (row_id,) in fetch_hot(connection, sql)]


def select_not_due(alias: str, stream: str, group: str, after: int, limit: int) -> list[int]:
    """The IDs of the group's rows that have no due time, in order."""
    connection = connections[alias]
    column = dialect_of(connection).columns("group")
    sql = (
        f"SELECT id FROM {STORED} WHERE stream = %s AND {column} = %s "
        f"AND due_at IS NULL AND id > {after:d} ORDER BY due_at, id LIMIT {limit:d}"
    )
    return [row_id for (row_id,) in fetch_hot(connection, sql, (stream, group))]
