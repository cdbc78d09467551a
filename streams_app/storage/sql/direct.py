"""Send SQL straight to libpq.

For the statements that run once for every event, Django's and psycopg's cursors cost more than
PostgreSQL does, and psycopg spends a round trip of its own on BEGIN.
"""

from collections.abc import Callable, Sequence
from typing import Any

Meanwhile = Callable[[], object] | None
_IDLE, _COMMAND_OK, _TUPLES_OK = 0, 1, 2


def is_possible(connection: Any) -> bool:
    """Not with another driver, nor while anyone is watching the queries."""
    return (
        connection.Database.__name__ == "psycopg"
        and not connection.execute_wrappers
        and not connection.queries_logged
    )


def execute(
    connection: Any, sql: str, params: Sequence[str | int], meanwhile: Meanwhile = None
) -> int:
    """Return the number of rows affected. `meanwhile` runs while PostgreSQL works."""
    results = _run(connection, sql, params, meanwhile)
    return sum([result.command_tuples or 0 for result in results])


def fetch(connection: Any, sql: str, params: Sequence[str | int]) -> list[Any]:
    from psycopg.adapt import Transformer

    result = _run(connection, sql, params, None)[-1]
    if not result.ntuples:
        return []
    loader = Transformer(connection.connection)
    loader.set_pgresult(result)
    return loader.load_rows(0, result.ntuples, tuple)


def _run(connection: Any, sql: str, params: Sequence[str | int], meanwhile: Meanwhile) -> list[Any]:
    from psycopg import errors, generators, pq

    connection.close_if_health_check_failed()
    if connection.connection is None:
        connection.ensure_connection()
    connection.validate_thread_sharing()
    connection.validate_no_broken_transaction()
    session = connection.connection
    with connection.wrap_database_errors, session.lock:
        libpq = session.pgconn
        quote = pq.Escaping(libpq).escape_literal
        literals = [
            quote(p.encode()) if isinstance(p, str) else b"%r" % p if type(p) is bool else b"%d" % p
            for p in params
        ]
        statement = sql.encode() % tuple(literals)
        if libpq.transaction_status == _IDLE and not session.autocommit:
            level = session.isolation_level
            isolation = f" ISOLATION LEVEL {level.name.replace('_', ' ')}" if level else ""
            statement = f"BEGIN{isolation}; ".encode() + statement
        libpq.send_query(statement)
        try:
            if meanwhile is not None:
                meanwhile()
        finally:
            # The statement's own failure matters more than any of `meanwhile`.
            results = session.wait(generators.execute(libpq))
            for result in results:
                if result.status not in (_COMMAND_OK, _TUPLES_OK):
                    raise errors.error_from_result(result)
        return results
