"""Run raw SQL, and read the database's clock."""

from collections.abc import Sequence
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper as Connection
from django.db.models import Expression

from streams_app.clock import SECOND
from streams_app.models.fields import InstantField
from streams_app.storage.sql import direct

_ROWS_PER_STATEMENT = 500

NOW = {
    "postgresql": "(EXTRACT(EPOCH FROM STATEMENT_TIMESTAMP()) * 1000000)::bigint",
    "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
    "sqlite": "(CAST(ROUND((JULIANDAY('now') - 2440587.5) * 86400000) AS INTEGER) * 1000 + 999)",
}
SUPPORTED_VENDORS = tuple(NOW)


class DatabaseNow(Expression):
    """The database's clock, plus some seconds. It is the one clock that all processes share."""

    def __init__(self, plus: float = 0) -> None:
        super().__init__(output_field=InstantField())
        self.plus = int(plus * SECOND)

    def as_sql(self, compiler: Any, connection: Connection) -> Any:
        return f"({NOW[connection.vendor]} + %s)", (self.plus,)


def fetch(connection: Connection, sql: str, params: Sequence[Any] = ()) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall())


def execute(connection: Connection, sql: str, params: Sequence[Any] = ()) -> int:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return int(cursor.rowcount)


def execute_hot(
    connection: Connection, sql: str, params: Sequence[Any], meanwhile: direct.Meanwhile = None
) -> int:
    """`execute` for hot paths, with only text, integers and booleans as parameters.

    `meanwhile` is a chance to work while the statement runs. Not every connection offers it.
    """
    if direct.is_possible(connection):
        return direct.execute(connection, sql, params, meanwhile)
    return execute(connection, sql, params)


def fetch_hot(connection: Connection, sql: str, params: Sequence[Any]) -> list[Any]:
    return (direct.fetch if direct.is_possible(connection) else fetch)(connection, sql, params)


def quoted(vendor: str, columns: str) -> str:
    quote = "`" if vendor == "mysql" else '"'
    return ", ".join(f"{quote}{column}{quote}" for column in columns.split())


def marks(count: int) -> str:
    return ", ".join(["%s"] * count)


def numbers(values: Sequence[int]) -> str:
    return ",".join([f"{value:d}" for value in values])


def insert_rows(connection: Connection, template: str, rows: Sequence[Sequence[Any]]) -> int:
    one_row = f"({marks(len(rows[0]))})"
    inserted = 0
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        chunk = rows[start : start + _ROWS_PER_STATEMENT]
        sql = template.format(", ".join([one_row] * len(chunk)))
        inserted += execute_hot(connection, sql, [value for row in chunk for value in row])
    return inserted


def database_now(alias: str) -> int:
    connection = connections[alias]
    return int(fetch(connection, f"SELECT {NOW[connection.vendor]}")[0][0])


def is_read_only(alias: str) -> bool:
    connection = connections[alias]
    question = {
        "postgresql": "SELECT current_setting('transaction_read_only') = 'on'",
        "mysql": "SELECT @@global.read_only NOT IN ('0', 'OFF')",
        "sqlite": "PRAGMA query_only",
    }
    return bool(fetch(connection, question[connection.vendor])[0][0])
