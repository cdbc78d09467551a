"""Write, select and mark outbox rows."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper as Connection
from django.db.models import BooleanField
from django.db.models.expressions import RawSQL

from streams_app.core.message import Stored
from streams_app.db import libpq
from streams_app.db.dialect import Dialect
from streams_app.db.dialects import dialect_of
from streams_app.db.statements import execute_hot, fetch, fetch_hot, insert_rows, numbers
from streams_app.db.transactions import may_commit_directly, take_write_lock
from streams_app.models import Lease, OutboxEvent, PartitionCursor

OUTBOX = OutboxEvent._meta.db_table
LEASE = Lease._meta.db_table
State = OutboxEvent.State
LARGE_PAYLOAD = 4096
_INSERTED = (
    f"{' '.join(Stored._fields)} tenant correlation_hash stream partitions "
    "key_hash business_hash state partition position created_at"
)
_LINE = "state stream partition position id"
_SENT_THROUGH = f"COALESCE((SELECT sent_through FROM {LEASE} WHERE name = 'relay'), 0)"


def insert_outbox(
    connection: Connection, rows: Sequence[Sequence[Any]], *, is_last: bool = False
) -> None:
    """The rows lack `created_at`. `is_last` says that the commit comes straight after."""
    dialect = dialect_of(connection)
    is_alone = is_last and len(rows) == 1
    if is_alone and libpq.is_possible(connection) and may_commit_directly(connection):
        template = f"{dialect.insert_template(OUTBOX, _INSERTED)}; COMMIT"
        insert_rows(connection, template, rows, dialect.stamped_row(len(rows[0])))
    else:
        dialect.insert(connection, OUTBOX, _INSERTED, rows, stamped=True)


def _holds_lease(connection: Connection, *, lock: bool) -> str:
    # The lock makes a takeover wait for this statement, so the new relay sees all of its effect.
    suffix = " FOR UPDATE" if lock and connection.features.has_select_for_update else ""
    held = f"EXISTS (SELECT 1 FROM {LEASE} WHERE name = 'relay' AND token = %s{suffix})"
    # Someone's lock on one stream's rows must not stop the relay of the others.
    return f"{dialect_of(connection).limit_lock_wait(connection)} AND {held}" if lock else held


def holds_relay_lease(alias: str, token: str) -> RawSQL:
    """A filter that lets a single-statement write through only for the current relay."""
    sql = _holds_lease(connections[alias], lock=True)
    return RawSQL(sql, (token,), output_field=BooleanField())


@lru_cache
def _ready_query(dialect: Dialect, limit: int, now: str) -> str:
    texts = {"data": "data", "previous": "previous", "attributes": "COALESCE(attributes, '')"}
    size = " + ".join(f"{dialect.byte_length}({text})" for text in texts.values())
    message = [
        f"CASE WHEN {size} <= {LARGE_PAYLOAD} THEN {texts[name]} END AS {name}"
        if name in texts
        else dialect.columns(name)
        for name in Stored._fields
    ]
    columns = f"state, position, id, partitions, {', '.join(message)}, {size} AS size, created_at"
    partition = dialect.columns("partition")
    due = {
        State.SCHEDULED: f" AND position <= {now}",
        State.UNSENT: f" AND position = 0 AND id > {_SENT_THROUGH}",
    }
    return " UNION ALL ".join(
        f"SELECT * FROM (SELECT {columns} FROM {OUTBOX} "
        f"WHERE state = {state:d} AND stream = %s AND {partition} = 0{due.get(state, '')} "
        f"ORDER BY position, id LIMIT {limit:d}) AS state_{state:d}"
        for state in (State.LOST, State.UNSENT, State.SCHEDULED)
    )


def select_ready(alias: str, stream: str, limit: int, token: str | None) -> list[Any]:
    """The first lost, unsent and due rows, from one snapshot. Large payloads come as NULL.

    With a `token`, nothing is returned unless its relay held the lease in that same snapshot,
    which proves that what the relay remembers of earlier rows is still true.
    """
    dialect = dialect_of(connection := connections[alias])
    sql, params = _ready_query(dialect, limit, dialect.now), [stream] * 3
    if token is not None:
        sql = f"SELECT * FROM ({sql}) AS ready WHERE {_holds_lease(connection, lock=False)}"
        params.append(token)
    return dialect.fetch_often(connection, sql, params)


def next_backlog(alias: str, state: int, after: str) -> tuple[str, int, int] | None:
    """Skip along the index to the next stream with rows in this state: its first ID and wait."""
    connection = connections[alias]
    dialect = dialect_of(connection)
    order = dialect.columns(_LINE)
    sql = f"SELECT stream, id, position - {dialect.now} FROM {OUTBOX} "
    sql += f"WHERE state = {state:d} AND stream > %s ORDER BY {order} LIMIT 1"
    return next(iter(fetch_hot(connection, sql, [after])), None)


def glance(alias: str, ahead: int) -> tuple[int, int, bool]:
    """The relay's `sent_through`, the last ID, and whether any row is waiting to be sent.

    Unsent rows count only among the `ahead` IDs after `sent_through`.
    """
    connection = connections[alias]
    first = f"SELECT id FROM {OUTBOX} WHERE"
    order = f"ORDER BY {dialect_of(connection).columns(_LINE)} LIMIT 1"
    lost, scheduled = (f"{first} state = {s:d} {order}" for s in (State.LOST, State.SCHEDULED))
    near = f"id > {_SENT_THROUGH} AND id <= {_SENT_THROUGH} + {ahead:d}"
    unsent = f"{first} {near} AND state + 0 = {State.UNSENT:d} ORDER BY id LIMIT 1"
    sql = f"SELECT {_SENT_THROUGH}, COALESCE((SELECT MAX(id) FROM {OUTBOX}), 0), "
    sql += f"COALESCE(({lost}), ({scheduled}), ({unsent}))"
    through, last, waiting = fetch_hot(connection, sql)[0]
    return through, last, waiting is not None


def first_unsent_after(alias: str, row_id: int) -> dict[str, int]:
    """Each stream's first unsent row. `+ 0` keeps this on the primary key."""
    sql = f"SELECT stream, MIN(id) FROM {OUTBOX} WHERE id > {row_id:d} AND id < {2**62:d} "
    return dict(fetch_hot(connections[alias], f"{sql} AND state + 0 = {State.UNSENT:d} GROUP BY 1"))


def select_states(alias: str, ids: Collection[int]) -> dict[str, tuple[int, int | None]]:
    """The state and first position of these rows, by event ID.

    Others may come too: a range is quicker than a list that nearly fills it.
    """
    low, high = min(ids), max(ids)
    listed = "" if high - low < 2 * len(ids) else f" AND id IN ({numbers(ids)})"
    sql = f"SELECT event_id, state, first_position FROM {OUTBOX} "
    found = fetch_hot(connections[alias], f"{sql} WHERE id BETWEEN {low:d} AND {high:d}{listed}")
    return {event_id: (state, first) for event_id, state, first in found}


def select_layout(alias: str, stream: str) -> tuple[int, int] | None:
    """The partition count in force, and the position after which it is."""
    connection = connections[alias]
    sql = f"SELECT partitions, COALESCE(starts_after, 0) FROM {PartitionCursor._meta.db_table} "
    sql += "WHERE stream = %s AND generation > 0 ORDER BY generation DESC LIMIT 1"
    return next(iter(dialect_of(connection).fetch_often(connection, sql, [stream])), None)


def still_scheduled(alias: str, ids: Sequence[int]) -> set[int]:
    """Of these due rows, the ones that no open transaction is cancelling."""
    connection = connections[alias]
    take_write_lock(connection)
    sql = f"SELECT id FROM {OUTBOX} WHERE id IN ({numbers(ids)}) AND state = {State.SCHEDULED:d}"
    if connection.features.has_select_for_update:
        sql += " FOR UPDATE"
    if connection.features.has_select_for_update_skip_locked:
        sql += " SKIP LOCKED"
    return {row[0] for row in fetch(connection, sql)}


def mark_sent(alias: str, ids: Sequence[int], partition: int, first: int, token: str) -> bool:
    """Give the rows consecutive positions from `first`. False means that the lease is gone."""
    connection = connections[alias]
    dialect = dialect_of(connection)
    if list(ids) == list(range(ids[0], ids[0] + len(ids))):
        position, rows = f"id + {first - ids[0]:d}", f"WHERE id BETWEEN {ids[0]:d} AND {ids[-1]:d}"
    else:
        position, rows = dialect.number_rows(ids, first)
    sql = (
        f"UPDATE {OUTBOX} SET state = {State.SENT:d}, "
        f"{dialect.columns('partition')} = {partition:d}, position = {position}, "
        f"first_position = COALESCE(first_position, {position}) "
        # A row that was erased meanwhile stays so. `+ 0` keeps this on the primary key.
        f"{rows} AND state + 0 < {State.SENT:d} AND {_holds_lease(connection, lock=True)}"
    )
    return execute_hot(connection, sql, [token]) > 0
