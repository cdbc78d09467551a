"""Run raw SQL."""

from collections.abc import Iterable, Sequence
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper as Connection

from streams_app.core.chunks import MIB
from streams_app.db import libpq

ROWS_PER_STATEMENT = 500
# Escaping can double this, and MySQL refuses packets over 16 MB by default.
BYTES_PER_STATEMENT = 4 * MIB


def fetch(connection: Connection, sql: str, params: Sequence[Any] = ()) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall())


def execute(connection: Connection, sql: str, params: Sequence[Any] = ()) -> int:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return int(cursor.rowcount)


def execute_hot(connection: Connection, sql: str, params: libpq.Params = ()) -> int:
    """`execute` for hot paths, with only text, integers, booleans and None as parameters."""
    return (libpq.execute if libpq.is_possible(connection) else execute)(connection, sql, params)


def fetch_hot(connection: Connection, sql: str, params: libpq.Params = ()) -> list[Any]:
    return (libpq.fetch if libpq.is_possible(connection) else fetch)(connection, sql, params)


def marks(count: int) -> str:
    return ", ".join(["%s"] * count)


def numbers(values: Iterable[int]) -> str:
    return ",".join([f"{value:d}" for value in values])


def insert_rows(
    connection: Connection, template: str, rows: Sequence[Sequence[Any]], one_row: str = ""
) -> int:
    """One statement. `template` has `{}` where the rows go."""
    one_row = one_row or f"({marks(len(rows[0]))})"
    sql = template.format(", ".join([one_row] * len(rows)))
    return execute_hot(connection, sql, [value for row in rows for value in row])
