"""Write, select and mark outbox rows."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper as Connection
from django.db.models import BooleanField
from django.db.models.expressions import RawSQL

from streams_app.models import Lease, OutboxEvent
from streams_app.storage.sql import direct
from streams_app.storage.sql.statements import (
    NOW,
    execute_hot,
    fetch,
    fetch_hot,
    insert_rows,
    numbers,
    quoted,
)
from streams_app.storage.sql.transactions import take_write_lock

OUTBOX = OutboxEvent._meta.db_table
LEASE = Lease._meta.db_table
State = OutboxEvent.State
LARGE_PAYLOAD = 4096


@cache
def _outbox_insert(vendor: str) -> str:
    columns = (
        "event_id type key business_id time data previous traceparent "
        "stream created_at key_hash business_hash partitions state partition position"
    )
    return f"INSERT INTO {OUTBOX} ({quoted(vendor, columns)}) VALUES {{}}"


def insert_outbox(connection: Connection, rows: Sequence[Sequence[Any]]) -> None:
    insert_rows(connection, _outbox_insert(connection.vendor), rows)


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
    size = f"{length}(data) + {length}(previous)"
    small = f"{size} <= {LARGE_PAYLOAD}"
    columns = (
        "state, position, id, partitions, "
        f"{quoted(vendor, 'event_id type key business_id time')}, "
        f"CASE WHEN {small} THEN data END AS data, "
        f"CASE WHEN {small} THEN previous END AS previous, traceparent, {size} AS size"
    )
    partition = quoted(vendor, "partition")
    due = {State.SCHEDULED: f" AND position <= {NOW[vendor]}"}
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
    return fetch_hot(connection, sql, params)


def next_backlog(alias: str, state: int, stream: str | None) -> tuple[int, str, int] | None:
    """Skip along the index to the next (state, stream) with rows to send, and its wait if any."""
    connection = connections[alias]
    columns = f"state, stream, position - {NOW[connection.vendor]}"
    order = quoted(connection.vendor, "state stream partition position")
    params: list[Any] = []
    if stream is None:
        where = f"state > {state:d} AND state < {State.SENT:d}"
    else:
        where, params = f"state = {state:d} AND stream > %s", [stream]
    sql = f"SELECT {columns} FROM {OUTBOX} WHERE {where} ORDER BY {order} LIMIT 1"
    return next(iter(fetch(connection, sql, params)), None)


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


def mark_sent(
    alias: str,
    ids: Sequence[int],
    partition: int,
    first: int,
    token: str,
    meanwhile: direct.Meanwhile,
) -> bool:
    """Give the rows consecutive positions from `first`. False means that the lease is gone."""
    connection = connections[alias]
    if list(ids) == list(range(ids[0], ids[0] + len(ids))):
        position, rows = f"id + {first - ids[0]:d}", f"WHERE id BETWEEN {ids[0]:d} AND {ids[-1]:d}"
    elif connection.vendor == "postgresql":
        position = f"{first - 1:d} + sent.place"
        rows = (
            f"FROM unnest('{{{numbers(ids)}}}'::bigint[]) WITH ORDINALITY AS sent (row_id, place) "
            f"WHERE id = sent.row_id AND id BETWEEN {min(ids):d} AND {max(ids):d}"
        )
    else:
        cases = " ".join([f"WHEN {row:d} THEN {place}" for place, row in enumerate(ids)])
        position, rows = f"{first:d} + CASE id {cases} END", f"WHERE id IN ({numbers(ids)})"
    sql = (
        f"UPDATE {OUTBOX} SET state = {State.SENT:d}, "
        f"{quoted(connection.vendor, 'partition')} = {partition:d}, position = {position}, "
        f"first_position = COALESCE(first_position, {position}) "
        f"{rows} AND {_holds_lease(connection, lock=True)}"
    )
    return execute_hot(connection, sql, [token], meanwhile) > 0
