"""Send SQL straight to libpq.

For the statements that run once for every event, Django's and psycopg's cursors cost more than
PostgreSQL does, and psycopg spends a round trip of its own on BEGIN.
"""

from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

Params = Sequence[str | int | None]
_PLAIN_CURSOR = BaseDatabaseWrapper._cursor  # type: ignore[attr-defined]
_IDLE, _COMMAND_OK, _TUPLES_OK = 0, 1, 2
# This module uses private parts of psycopg, so any other release goes through Django's cursor.
_KNOWN_RELEASES = ("3.2.", "3.3.")


@cache
def _is_known(driver: ModuleType) -> bool:
    return driver.__name__ == "psycopg" and driver.__version__.startswith(_KNOWN_RELEASES)


def is_possible(connection: Any) -> bool:
    """Not with another driver, in psycopg's pipeline mode, or while anything watches the queries.

    A backend with cursors of its own, as django-tenants has, may prepare the session there.
    """
    session = connection.connection
    return (
        _is_known(connection.Database)
        and session is not None
        and not session.pgconn.pipeline_status
        and not connection.execute_wrappers
        and not connection.queries_logged
        and type(connection)._cursor is _PLAIN_CURSOR
    )


def execute(connection: Any, sql: str, params: Params) -> int:
    """Return the number of rows affected. `sql` may hold several statements."""
    return _rows_affected(_run(connection, sql, params))


def run_script(connection: Any, sql: str, params: Params, *, must_succeed: int) -> int | None:
    """Like `execute`, but return None for an error after the first `must_succeed` statements."""
    results = _run(connection, sql, params, must_succeed)
    if results[-1].status not in (_COMMAND_OK, _TUPLES_OK):
        return None
    return _rows_affected(results)


def _rows_affected(results: list[Any]) -> int:
    return sum([result.command_tuples or 0 for result in results])


def fetch(connection: Any, sql: str, params: Params) -> list[Any]:
    result = _run(connection, sql, params)[-1]
    if not result.ntuples:
        return []
    loader = connection.Database.adapt.Transformer(connection.connection)
    loader.set_pgresult(result)
    return loader.load_rows(0, result.ntuples, tuple)


def _word(value: int | None) -> bytes:
    return b"NULL" if value is None else b"%r" % value if type(value) is bool else b"%d" % value


def _run(connection: Any, sql: str, params: Params, checked: int | None = None) -> list[Any]:
    connection.close_if_health_check_failed()
    if connection.connection is None:
        connection.ensure_connection()
    connection.validate_thread_sharing()
    connection.validate_no_broken_transaction()
    psycopg, session = connection.Database, connection.connection
    with connection.wrap_database_errors, session.lock:
        libpq = session.pgconn
        quote = psycopg.pq.Escaping(libpq).escape_literal
        literals = [
            quote(p.encode()) if isinstance(p, str) else b"%d" % p if type(p) is int else _word(p)
            for p in params
        ]
        statement = sql.encode() % tuple(literals)
        if libpq.transaction_status == _IDLE and not session.autocommit:
            level = session.isolation_level
            isolation = f" ISOLATION LEVEL {level.name.replace('_', ' ')}" if level else ""
            statement = f"BEGIN{isolation}; ".encode() + statement
        libpq.send_query(statement)
        results = session.wait(psycopg.generators.execute(libpq))
        for result in results[:checked]:
            if result.status not in (_COMMAND_OK, _TUPLES_OK):
                raise psycopg.errors.error_from_result(result)
        return results
