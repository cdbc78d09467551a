"""Write receipts, and look for waiting events."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper as Connection

from streams_app.models import FailedEvent, ProcessedEvent
from streams_app.storage.sql import direct
from streams_app.storage.sql.statements import (
    NOW,
    execute_hot,
    fetch,
    fetch_hot,
    insert_rows,
    marks,
    numbers,
    quoted,
)
from streams_app.storage.sql.transactions import (
    LOCK_WAIT,
    idle_limit,
    idle_milliseconds,
    limit_mariadb_idle,
    with_lock_limit,
)

PROCESSED = ProcessedEvent._meta.db_table
FAILED = FailedEvent._meta.db_table

_PROCESSED_COLUMNS = (
    "business_hash scope_hash data_hash generated_id type business_id event_id attempt key_hash "
    "stream group processed_at"
)


@cache
def _processed_insert(vendor: str) -> str:
    target = f"INTO {PROCESSED} ({quoted(vendor, _PROCESSED_COLUMNS)}) VALUES {{}}"
    if vendor == "mysql":
        return f"INSERT IGNORE {target}"
    return f"INSERT {target} ON CONFLICT (business_hash, scope_hash) DO NOTHING"


@cache
def _postgres_processed_insert(many: bool, idle: float, as_script: bool) -> str:
    """It affects one row if all were new, and none otherwise.

    The limits go with the INSERT because a statement of their own costs a round trip, and a
    session-wide SET would leak to other clients behind PgBouncer. After the wait for a rival, the
    handler gets its usual lock_timeout back.
    """
    target = f"INSERT INTO {PROCESSED} ({quoted('postgresql', _PROCESSED_COLUMNS)})"
    ignore = "ON CONFLICT (business_hash, scope_hash) DO NOTHING"
    if as_script and not many:
        # Quicker than set_config, but Django's cursors take only one statement.
        return (
            f"SET LOCAL idle_in_transaction_session_timeout = {idle_milliseconds(idle)}; "
            f"SET LOCAL lock_timeout = '{LOCK_WAIT}s'; {target} VALUES ({marks(12)}) {ignore}; "
            "SET LOCAL lock_timeout TO DEFAULT"
        )
    limits = f"{idle_limit(idle)} || set_config('lock_timeout', '{LOCK_WAIT}s', true) <> ''"
    restore = "set_config('lock_timeout', NULL, true)"
    if not many:
        stamp = f"CASE WHEN {limits} THEN %s::bigint END"
        return f"{target} VALUES ({marks(11)}, {stamp}) {ignore} RETURNING {restore}"
    values = (
        "(r->0)::bigint, (r->1)::bigint, (r->2)::bigint, (r->3)::boolean, "
        "r->>4, r->>5, r->>6, (r->7)::int, (r->8)::bigint, %s, %s, %s"
    )
    return (
        f"WITH added AS ({target} SELECT {values} FROM jsonb_array_elements(%s::jsonb) AS r "
        f"WHERE (SELECT {limits}) {ignore} RETURNING 1) "
        f"SELECT {restore} FROM added HAVING count(*) = %s"
    )


def insert_processed(
    connection: Connection,
    rows: list[tuple[Any, ...]],
    common: tuple[str, str, int],
    idle: float,
    meanwhile: direct.Meanwhile,
) -> bool:
    """Insert the missing rows, and say whether all were. `common` is stream, group and time."""
    if connection.vendor == "postgresql":
        sql = _postgres_processed_insert(len(rows) > 1, idle, direct.is_possible(connection))
        params = rows[0] + common if len(rows) == 1 else (*common, json.dumps(rows), len(rows))
        return execute_hot(connection, sql, params, meanwhile) == 1
    if connection.vendor == "mysql":
        limit_mariadb_idle(connection, idle)
    template = with_lock_limit(connection, _processed_insert(connection.vendor))
    return insert_rows(connection, template, [row + common for row in rows]) == len(rows)


def select_processed(alias: str, business_hashes: Sequence[int]) -> list[Any]:
    connection = connections[alias]
    columns = "business_hash scope_hash data_hash event_id type stream group"
    sql = f"SELECT {quoted(connection.vendor, columns)} FROM {PROCESSED} "
    return fetch_hot(connection, f"{sql} WHERE business_hash IN ({numbers(business_hashes)})", ())


def has_failed_events(alias: str, stream: str, group: str) -> bool:
    connection = connections[alias]
    column = quoted(connection.vendor, "group")
    sql = f"SELECT 1 FROM {FAILED} WHERE stream = %s AND {column} = %s ORDER BY due_at, id LIMIT 1"
    return bool(fetch_hot(connection, sql, (stream, group)))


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
            f"WHERE line IN ({numbers(list(free))}) ORDER BY line LIMIT {limit}) AS occupied"
        )
        if identities:
            sql += (
                f" UNION ALL SELECT identity, NULL FROM {FAILED} "
                f"WHERE identity IN ({marks(len(identities))})"
            )
        rows = fetch(connection, sql, identities)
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
        f"SELECT id, due_at - {NOW[connection.vendor]} FROM {FAILED} "
        f"WHERE stream = %s AND {quoted(connection.vendor, 'group')} = %s AND due_at >= 0 "
        f"ORDER BY due_at, id LIMIT {limit:d}"
    )
    return fetch(connection, sql, (stream, group))
