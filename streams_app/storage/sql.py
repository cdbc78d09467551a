"""All raw SQL. It is used on hot paths, and where the ORM has no way to say the thing."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from django.db import Error, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper as Connection
from django.db.models import BooleanField, Expression
from django.db.models.expressions import RawSQL

from streams_app.clock import SECOND
from streams_app.models import FailedEvent, Lease, OutboxEvent, ProcessedEvent
from streams_app.models.fields import InstantField

OUTBOX = OutboxEvent._meta.db_table
PROCESSED = ProcessedEvent._meta.db_table
FAILED = FailedEvent._meta.db_table
LEASE = Lease._meta.db_table
State = OutboxEvent.State

LOCK_WAIT = 1
"""Seconds that a worker waits for a rival's lock before it turns to other events."""
LARGE_PAYLOAD = 16 * 1024
_ROWS_PER_STATEMENT = 500

_NOW = {
    "postgresql": "(EXTRACT(EPOCH FROM STATEMENT_TIMESTAMP()) * 1000000)::bigint",
    "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
    "sqlite": "(CAST(ROUND((JULIANDAY('now') - 2440587.5) * 86400000) AS INTEGER) * 1000 + 999)",
}
SUPPORTED_VENDORS = tuple(_NOW)


class DatabaseNow(Expression):
    """The database's clock, plus some seconds. It is the one clock that all processes share."""

    def __init__(self, plus: float = 0) -> None:
        super().__init__(output_field=InstantField())
        self.plus = int(plus * SECOND)

    def as_sql(self, compiler: Any, connection: Connection) -> Any:
        return f"({_NOW[connection.vendor]} + %s)", (self.plus,)


def _fetch(connection: Connection, sql: str, params: Sequence[Any] = ()) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall())


def _execute(connection: Connection, sql: str, params: Sequence[Any] = ()) -> int:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return int(cursor.rowcount)


def _quoted(vendor: str, columns: str) -> str:
    quote = "`" if vendor == "mysql" else '"'
    return ", ".join(f"{quote}{column}{quote}" for column in columns.split())


def _marks(count: int) -> str:
    return ", ".join(["%s"] * count)


def _numbers(values: Sequence[int]) -> str:
    return ",".join([f"{value:d}" for value in values])


def _insert(connection: Connection, template: str, rows: Sequence[Sequence[Any]]) -> int:
    one_row = f"({_marks(len(rows[0]))})"
    inserted = 0
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        chunk = rows[start : start + _ROWS_PER_STATEMENT]
        sql = template.format(", ".join([one_row] * len(chunk)))
        inserted += _execute(connection, sql, [value for row in chunk for value in row])
    return inserted


def database_now(alias: str) -> int:
    connection = connections[alias]
    return int(_fetch(connection, f"SELECT {_NOW[connection.vendor]}")[0][0])


def is_read_only(alias: str) -> bool:
    connection = connections[alias]
    question = {
        "postgresql": "SELECT current_setting('transaction_read_only') = 'on'",
        "mysql": "SELECT @@global.read_only NOT IN ('0', 'OFF')",
        "sqlite": "PRAGMA query_only",
    }
    return bool(_fetch(connection, question[connection.vendor])[0][0])


# Transactions


def take_write_lock(connection: Connection) -> None:
    """SQLite waits for the lock on a transaction's first statement, but fails on an upgrade."""
    if connection.vendor == "sqlite":
        _execute(connection, f"UPDATE {LEASE} SET id = id WHERE 0")


def _idle_limit(seconds: float) -> str:
    # The margin lets a live worker's own watchdog act, and report, first.
    milliseconds = min(math.ceil(seconds * 1000) + 2000, 2**31 - 1)
    return f"set_config('idle_in_transaction_session_timeout', '{milliseconds}', true)"


def _limit_mariadb_idle(connection: Any, seconds: float) -> None:
    wanted = (connection.connection, min(math.ceil(seconds) + 2, 31_536_000))
    if connection.mysql_is_mariadb and getattr(connection, "streams_idle", None) != wanted:
        _execute(connection, f"SET SESSION idle_transaction_timeout = {wanted[1]}")
        connection.streams_idle = wanted


def _bounded(connection: Any, statement: str) -> str:
    if connection.vendor == "mysql" and connection.mysql_is_mariadb:
        return f"SET STATEMENT innodb_lock_wait_timeout = {LOCK_WAIT} FOR {statement}"
    return statement


@contextmanager
def guarded_transaction(alias: str, idle: float = 5) -> Iterator[None]:
    """A transaction that neither waits long for a frozen process nor, frozen, holds others up."""
    connection = connections[alias]
    outermost = not connection.in_atomic_block
    try:
        with transaction.atomic(using=alias):
            if connection.vendor == "postgresql" and outermost:
                limit_wait = f"set_config('lock_timeout', '{LOCK_WAIT * 3}s', true)"
                _execute(connection, f"SELECT {_idle_limit(idle)}, {limit_wait}")
            elif connection.vendor == "mysql" and outermost:
                _limit_mariadb_idle(connection, idle)
            take_write_lock(connection)
            yield
    finally:
        if outermost:
            with suppress(Error):
                forget_session_limits(alias)


def restore_lock_wait(alias: str) -> None:
    """Let user code inside a guarded transaction wait for locks as it usually would."""
    if connections[alias].vendor == "postgresql":
        _execute(connections[alias], "SET LOCAL lock_timeout TO DEFAULT")


def forget_session_limits(alias: str) -> None:
    """Undo MariaDB's session-wide idle limit before user code runs outside our transactions."""
    connection: Any = connections[alias]
    if getattr(connection, "streams_idle", None):
        _execute(connection, "SET SESSION idle_transaction_timeout = DEFAULT")
        connection.streams_idle = None


def transaction_is_doomed(connection: Connection) -> bool:
    if connection.needs_rollback or connection.closed_in_transaction:
        return True
    in_error = 3
    return (
        connection.vendor == "postgresql"
        and connection.connection.info.transaction_status == in_error
    )


# The outbox


@cache
def _outbox_insert(vendor: str) -> str:
    columns = (
        "event_id type key business_id time data previous traceparent "
        "stream created_at key_hash business_hash partitions state partition position"
    )
    return f"INSERT INTO {OUTBOX} ({_quoted(vendor, columns)}) VALUES {{}}"


def insert_outbox(connection: Connection, rows: Sequence[Sequence[Any]]) -> None:
    _insert(connection, _outbox_insert(connection.vendor), rows)


def _holds_lease(connection: Connection, *, lock: bool) -> str:
    # The lock makes a takeover wait for this statement, so the new relay sees all of its effect.
    suffix = " FOR UPDATE" if lock and connection.features.has_select_for_update else ""
    return f"EXISTS (SELECT 1 FROM {LEASE} WHERE name = 'relay' AND token = %s{suffix})"


def holds_relay_lease(alias: str, token: str) -> RawSQL:
    """A filter that lets a single-statement write through only for the current relay."""
    sql = _holds_lease(connections[alias], lock=True)
    return RawSQL(sql, (token,), output_field=BooleanField())


@cache
def _ready_query(vendor: str, limit: int) -> str:
    length = "LENGTH" if vendor == "sqlite" else "OCTET_LENGTH"
    small = f"{length}(data) + {length}(previous) <= {LARGE_PAYLOAD}"
    columns = (
        "state, position, id, partitions, "
        f"{_quoted(vendor, 'event_id type key business_id time')}, "
        f"CASE WHEN {small} THEN data END AS data, "
        f"CASE WHEN {small} THEN previous END AS previous, traceparent"
    )
    partition = _quoted(vendor, "partition")
    due = {State.SCHEDULED: f" AND position <= {_NOW[vendor]}"}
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
    connection = connections[alias]
    sql, params = _ready_query(connection.vendor, limit), [stream] * 3
    if token is not None:
        sql = f"SELECT * FROM ({sql}) AS ready WHERE {_holds_lease(connection, lock=False)}"
        params.append(token)
    return _fetch(connection, sql, params)


def next_backlog(alias: str, state: int, stream: str | None) -> tuple[int, str, int] | None:
    """Skip along the index to the next (state, stream) with rows to send, and its wait if any."""
    connection = connections[alias]
    columns = f"state, stream, position - {_NOW[connection.vendor]}"
    order = _quoted(connection.vendor, "state stream partition position")
    params: list[Any] = []
    if stream is None:
        where = f"state > {state:d} AND state < {State.SENT:d}"
    else:
        where, params = f"state = {state:d} AND stream > %s", [stream]
    sql = f"SELECT {columns} FROM {OUTBOX} WHERE {where} ORDER BY {order} LIMIT 1"
    return next(iter(_fetch(connection, sql, params)), None)


def still_scheduled(alias: str, ids: Sequence[int]) -> set[int]:
    """Of these due rows, the ones that no open transaction is cancelling."""
    connection = connections[alias]
    take_write_lock(connection)
    sql = f"SELECT id FROM {OUTBOX} WHERE id IN ({_numbers(ids)}) AND state = {State.SCHEDULED:d}"
    if connection.features.has_select_for_update:
        sql += " FOR UPDATE"
    if connection.features.has_select_for_update_skip_locked:
        sql += " SKIP LOCKED"
    return {row[0] for row in _fetch(connection, sql)}


def mark_sent(alias: str, ids: Sequence[int], partition: int, first: int, token: str) -> bool:
    """Give the rows consecutive positions from `first`. False means that the lease is gone."""
    connection = connections[alias]
    if connection.vendor == "postgresql":
        position = f"{first - 1:d} + sent.place"
        rows = (
            f"FROM unnest('{{{_numbers(ids)}}}'::bigint[]) WITH ORDINALITY AS sent (row_id, place) "
            f"WHERE id = sent.row_id AND id BETWEEN {min(ids):d} AND {max(ids):d}"
        )
    else:
        cases = " ".join([f"WHEN {row:d} THEN {place}" for place, row in enumerate(ids)])
        position, rows = f"{first:d} + CASE id {cases} END", f"WHERE id IN ({_numbers(ids)})"
    sql = (
        f"UPDATE {OUTBOX} SET state = {State.SENT:d}, "
        f"{_quoted(connection.vendor, 'partition')} = {partition:d}, position = {position}, "
        f"first_position = COALESCE(first_position, {position}) "
        f"{rows} AND {_holds_lease(connection, lock=True)}"
    )
    return _execute(connection, sql, [token]) > 0


# The inbox

_PROCESSED_COLUMNS = (
    "business_hash scope_hash data_hash generated_id type business_id event_id attempt key_hash "
    "stream group processed_at"
)


@cache
def _processed_insert(vendor: str) -> str:
    target = f"INTO {PROCESSED} ({_quoted(vendor, _PROCESSED_COLUMNS)}) VALUES {{}}"
    if vendor == "mysql":
        return f"INSERT IGNORE {target}"
    return f"INSERT {target} ON CONFLICT (business_hash, scope_hash) DO NOTHING"


@cache
def _postgres_processed_insert(many: bool, idle: float) -> str:
    # The limits ride on the INSERT because a statement of their own costs a round trip, and a
    # session-wide SET would leak to other clients behind PgBouncer. RETURNING runs after the
    # wait for a rival, and gives the handler its usual lock_timeout back.
    limits = f"{_idle_limit(idle)} || set_config('lock_timeout', '{LOCK_WAIT}s', true) <> ''"
    restore = "set_config('lock_timeout', NULL, true)"
    target = f"INSERT INTO {PROCESSED} ({_quoted('postgresql', _PROCESSED_COLUMNS)})"
    ignore = "ON CONFLICT (business_hash, scope_hash) DO NOTHING"
    if not many:
        stamp = f"CASE WHEN {limits} THEN %s::bigint END"
        return f"{target} VALUES ({_marks(11)}, {stamp}) {ignore} RETURNING {restore}"
    values = (
        "(r->>0)::bigint, (r->>1)::bigint, (r->>2)::bigint, (r->>3)::boolean, "
        "r->>4, r->>5, r->>6, (r->>7)::int, (r->>8)::bigint, %s, %s, %s"
    )
    return (
        f"WITH added AS ({target} SELECT {values} FROM jsonb_array_elements(%s::jsonb) AS r "
        f"WHERE (SELECT {limits}) {ignore} RETURNING 1) SELECT count(*), {restore} FROM added"
    )


def insert_processed(
    connection: Connection, rows: list[tuple[Any, ...]], common: tuple[str, str, int], idle: float
) -> int:
    """Insert the rows that do not exist yet and count them. `common` is stream, group, time."""
    if connection.vendor == "postgresql":
        sql = _postgres_processed_insert(len(rows) > 1, idle)
        if len(rows) == 1:
            return _execute(connection, sql, rows[0] + common)
        return int(_fetch(connection, sql, (*common, json.dumps(rows)))[0][0])
    if connection.vendor == "mysql":
        _limit_mariadb_idle(connection, idle)
    template = _bounded(connection, _processed_insert(connection.vendor))
    return _insert(connection, template, [row + common for row in rows])


def has_failed_events(alias: str, stream: str, group: str) -> bool:
    connection = connections[alias]
    column = _quoted(connection.vendor, "group")
    sql = f"SELECT 1 FROM {FAILED} WHERE stream = %s AND {column} = %s ORDER BY due_at, id LIMIT 1"
    return bool(_fetch(connection, sql, (stream, group)))


def select_stored(
    alias: str, identities: Sequence[str], lines: Sequence[int]
) -> tuple[set[str], set[int]]:
    """Which of these events already have a `FailedEvent`, and which of these lines are occupied."""
    connection = connections[alias]
    known: set[str] = set()
    free = set(lines)
    # One line can hold any number of rows, so read a page at a time and drop the lines seen.
    while True:
        limit = len(free) + 100
        sql = (
            f"SELECT * FROM (SELECT '' AS identity, line FROM {FAILED} "
            f"WHERE line IN ({_numbers(list(free))}) ORDER BY line LIMIT {limit}) AS occupied"
        )
        if identities:
            sql += (
                f" UNION ALL SELECT identity, NULL FROM {FAILED} "
                f"WHERE identity IN ({_marks(len(identities))})"
            )
        rows = _fetch(connection, sql, identities)
        known.update(identity for identity, line in rows if line is None)
        occupied = [line for _, line in rows if line is not None]
        free.difference_update(occupied)
        if len(occupied) < limit or not free:
            return known, set(lines) - free
        identities = ()


def select_next_due(alias: str, stream: str, group: str, limit: int) -> list[tuple[int, int]]:
    """The group's waiting rows that come due first, as (ID, microseconds until due)."""
    connection = connections[alias]
    sql = (
        f"SELECT id, due_at - {_NOW[connection.vendor]} FROM {FAILED} "
        f"WHERE stream = %s AND {_quoted(connection.vendor, 'group')} = %s AND due_at >= 0 "
        f"ORDER BY due_at, id LIMIT {limit:d}"
    )
    return _fetch(connection, sql, (stream, group))
