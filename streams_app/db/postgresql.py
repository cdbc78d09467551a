"""PostgreSQL. Limits are set for one transaction, since PgBouncer shares sessions out."""

import os
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from django.db import OperationalError

from streams_app.db import arrays, libpq, plans
from streams_app.db.dialect import (
    CONNECT_TIMEOUT,
    DEDUP_COLUMNS,
    LOCK_WAIT,
    PROCESSED,
    SKIP_APPLIED,
    WORKER_OWNED,
    Ahead,
    Chain,
    DedupRow,
    Dialect,
    Shared,
    idle_limit,
    once_per_session,
    socket_of,
)
from streams_app.db.statements import execute, execute_hot, fetch, marks, numbers

_LOCK_STATES = {"55P03", "40P01", "40001"}
_RUN_AGAIN_STATES = {"40P01", "40001"}
_SETUP_STATES = {"42501", "42P01", "42703"}
_IDLE, _LOCK = "idle_in_transaction_session_timeout", "lock_timeout"
_DURABILITY = "synchronous_commit"
_MARK = "default_transaction_read_only"
"""Set for a handler's transaction, where it has no effect. The server reports when that ends."""
_NO_TRANSACTION, _ACTIVE, _IN_ERROR = 0, 1, 3
_SETTINGS = (
    *("session_authorization", "role", "search_path"),
    *("default_transaction_read_only", "statement_timeout"),
)
_WIDTH = len(DEDUP_COLUMNS.split())
_PREPARED = "streams_app_dedup"
_OURS = "SELECT name FROM pg_prepared_statements WHERE starts_with(name, 'streams_app_')"
_CHECK_CONSTRAINTS = "SET CONSTRAINTS ALL IMMEDIATE; SET CONSTRAINTS ALL DEFERRED"
_WORTH_ARRAYS = 8
_LOCK_WAIT_AHEAD = 0.002
"""The last event's outcome waits for this, so a rival is left to the usual path."""


class _Session(NamedTuple):
    # The user's own limits, in seconds.
    idle: float
    lock: float
    durability: str
    """Its `synchronous_commit`, which one handler must not weaken for the next."""
    is_workers: bool
    prepares: bool
    server_check: str
    """Behind a pooler: a condition that fails once the session has moved to another server."""


def _insert(rows: str) -> str:
    columns = PostgreSQL().columns(DEDUP_COLUMNS)
    return f"INSERT INTO {PROCESSED} ({columns}) {rows} {SKIP_APPLIED}"


def _read_session(connection: Any) -> _Session:
    seconds = "EXTRACT(EPOCH FROM current_setting(%s)::interval)"
    question = f"SELECT {seconds}, {seconds}, pg_backend_pid(), {PostgreSQL.server}, "
    question += f"current_setting('{_DURABILITY}')"
    ((idle, lock, pid, server, durability),) = fetch(connection, question, (_IDLE, _LOCK))
    # A pooler hands out process IDs of its own, and psycopg drops all prepared statements if it
    # has any. Otherwise this session stays ours, and what is prepared stays in it.
    session = connection.connection
    is_workers = connection.settings_dict.get(WORKER_OWNED, False)
    is_pooled = session.info.backend_pid != pid
    keeps_prepared = not is_pooled and getattr(session, "prepare_threshold", 0) is None
    if prepares := is_workers and keeps_prepared:
        values = ", ".join(f"${place}" for place in range(1, _WIDTH + 1))
        # A backend with a pool of its own may have lent us this session before.
        for (name,) in fetch(connection, _OURS):
            execute(connection, f"DEALLOCATE {name}")
        execute(connection, f"PREPARE {_PREPARED} AS {_insert(f'VALUES ({values})')}")
    # The cast is how plain SQL can raise.
    same = f"CASE {PostgreSQL.server} WHEN {server:d} THEN '1' ELSE 'the server has changed' END"
    check = f"({same})::int = 1" if is_workers and is_pooled else ""
    return _Session(float(idle), float(lock), durability, is_workers, prepares, check)


def _milliseconds(seconds: float) -> int:
    return min(round(seconds * 1000), 2**31 - 1)


def _set(name: str, seconds: float) -> str:
    return f"set_config('{name}', '{_milliseconds(seconds)}', true)"


def _transaction_status(connection: Any) -> int:
    session = connection.connection
    status = session.pgconn if hasattr(session, "pgconn") else session.info  # Or psycopg2.
    return int(status.transaction_status)


def _begin_if_ended(run: Any, sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
    """psycopg2 misses a handler's own `ROLLBACK`, and would commit each statement after it."""
    connection = context["connection"]
    if connection.in_atomic_block and _transaction_status(connection) == _NO_TRANSACTION:
        with connection.wrap_database_errors:
            connection.connection.rollback()
    return run(sql, params, many, context)


def _sqlstate(error: BaseException) -> str | None:
    return getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None)


@lru_cache(maxsize=1024)
def _dedup_insert(
    session: _Session,
    timeout: float,
    batch: str = "",
    *,
    as_script: bool = False,
    lock_wait: float = LOCK_WAIT,
) -> str:
    """It affects one row if all were new, and none otherwise. `batch` selects several rows.

    The limits go with the INSERT because a statement of their own costs a round trip. After the
    wait for a rival, the handler gets the user's lock_timeout back.
    """
    settings: dict[str, object] = {
        _IDLE: _milliseconds(idle_limit(timeout, session.idle)),
        _LOCK: _milliseconds(lock_wait),
    }
    settings |= {_DURABILITY: session.durability, _MARK: "on"} if session.is_workers else {}
    if as_script:
        insert = _insert(f"VALUES ({marks(_WIDTH)})")
        prepared = f"EXECUTE {_PREPARED} ({marks(_WIDTH)})"
        # Quicker than set_config, but Django's cursors take only one statement.
        check = session.server_check and f"SELECT WHERE NOT {session.server_check}; "
        each = "".join(f"SET LOCAL {name} = '{value}'; " for name, value in settings.items())
        return (
            f"{check}{each}{prepared if session.prepares else insert}; "
            f"SET LOCAL {_LOCK} = {_milliseconds(session.lock)}"
        )
    limits = " || ".join(f"set_config('{n}', '{value}', true)" for n, value in settings.items())
    limits += " <> ''"
    limits += session.server_check and f" AND {session.server_check}"
    restore = _set(_LOCK, session.lock)
    if not batch:
        stamp = f"CASE WHEN {limits} THEN %s::bigint END"
        return f"{_insert(f'VALUES ({marks(_WIDTH - 1)}, {stamp})')} RETURNING {restore}"
    rows = f"SELECT {batch}, %s, %s, %s WHERE (SELECT {limits})"
    return (
        f"WITH added AS ({_insert(rows)} RETURNING 1) "
        f"SELECT {restore} FROM added HAVING count(*) = %s"
    )


class PostgreSQL(Dialect):
    server_clock = "(EXTRACT(EPOCH FROM STATEMENT_TIMESTAMP()) * 1000000)::bigint"
    server = "(EXTRACT(EPOCH FROM pg_postmaster_start_time()) * 1000000)::bigint"
    # A queue's size changes faster than its statistics. Given an upper bound, the planner would
    # sort all the rows with that value, or walk the primary key.
    seek = ">="

    def name(self, connection: Any) -> str:
        return fetch(connection, "SELECT current_database()")[0][0]

    def system_and_lineage(self, connection: Any, table: str) -> tuple[str, str]:
        allowed = "has_function_privilege('pg_control_system()', 'EXECUTE')"
        question = f"SELECT (SELECT min(tableoid || ' ' || xmin) FROM {table}), {allowed}"
        ((lineage, may_ask),) = fetch(connection, question)
        question = "SELECT system_identifier FROM pg_control_system()"
        return str(fetch(connection, question)[0][0]) if may_ask else "", lineage

    def connection_options(self) -> dict[str, Any]:
        options = {"keepalives_idle": 15, "keepalives_interval": 5, "keepalives_count": 3}
        timeout = os.environ.get("PGCONNECT_TIMEOUT", CONNECT_TIMEOUT)
        return {**options, "tcp_user_timeout": 30_000, "connect_timeout": timeout}

    def begin_session(self, connection: Any, *, writes: bool) -> None:
        wrappers = connection.execute_wrappers
        if connection.Database.__name__ == "psycopg2" and _begin_if_ended not in wrappers:
            wrappers.insert(0, _begin_if_ended)
        # Not pg_is_in_recovery(), which Pgpool would send to the primary.
        if writes and fetch(connection, "SELECT current_setting('in_hot_standby')")[0][0] == "on":
            connection.close()
            raise OperationalError(
                "The connection reads from a replica, and workers need the primary. Behind "
                "Pgpool, set load_balance_mode = off, or give them the primary's own address."
            )

    def is_waiting(self, connection: Any) -> bool:
        return _transaction_status(connection) == _ACTIVE

    def free_connections(self, connection: Any) -> int | None:
        if once_per_session(connection, _read_session).server_check:  # A pooler has its own limit.
            return None
        question = """
            SELECT LEAST(
                current_setting('max_connections')::int - count(*)
                    - current_setting('superuser_reserved_connections')::int,
                (SELECT NULLIF(rolconnlimit, -1) FROM pg_roles WHERE rolname = session_user)
                    - count(*) FILTER (WHERE usename = session_user),
                (SELECT NULLIF(datconnlimit, -1) FROM pg_database WHERE datname = current_catalog)
                    - count(*) FILTER (WHERE datname = current_catalog)
            ) FROM pg_stat_activity WHERE datname IS NOT NULL
        """
        return int(fetch(connection, question)[0][0])

    def writers(self, connection: Any, table: str) -> set[str]:
        question = (
            "SELECT virtualtransaction FROM pg_locks "
            "WHERE relation = %s::regclass AND mode = 'RowExclusiveLock'"
        )
        return {name for (name,) in fetch(connection, question, (table,))}

    def may_write(self, connection: Any, table: str) -> bool:
        question = (
            "SELECT current_setting('transaction_read_only') = 'off' "
            "AND has_table_privilege(%s::text, 'INSERT, UPDATE')"
        )
        return bool(fetch(connection, question, (table,))[0][0])

    def is_lock_error(self, error: BaseException) -> bool:
        return _sqlstate(error) in _LOCK_STATES

    def must_run_again(self, error: BaseException) -> bool:
        return _sqlstate(error) in _RUN_AGAIN_STATES

    def is_setup_error(self, error: BaseException) -> bool:
        return _sqlstate(error) in _SETUP_STATES

    def cut_off(self, connection: Any) -> None:
        session = connection.connection
        # Closing would free memory that the other thread is using.
        with suppress(OSError), socket_of(session.fileno()) as link:
            # The server does not notice the closed socket while it runs a statement.
            with suppress(connection.Database.Error):
                session.cancel_safe(timeout=1) if hasattr(
                    session, "cancel_safe"
                ) else session.cancel()
            link.shutdown(socket.SHUT_RDWR)

    def set_limits(self, connection: Any, timeout: float) -> None:
        idle = idle_limit(timeout, once_per_session(connection, _read_session).idle)
        execute_hot(connection, f"SELECT {_set(_IDLE, idle)}, {_set(_LOCK, LOCK_WAIT * 3)}")

    def restore_lock_wait(self, connection: Any) -> None:
        users = once_per_session(connection, _read_session).lock
        execute(connection, f"SELECT {_set(_LOCK, users)}")

    def limit_lock_wait(self, connection: Any) -> str:
        return f"(SELECT {_set(_LOCK, LOCK_WAIT)}) <> ''"

    def has_aborted(self, connection: Any) -> bool:
        return _transaction_status(connection) == _IN_ERROR

    def is_in_transaction(self, connection: Any) -> bool:
        return _transaction_status(connection) != _NO_TRANSACTION

    def may_have_begun_anew(self, connection: Any) -> bool:
        is_marked = connection.connection.info.parameter_status(_MARK) == "on"
        return not is_marked and super().may_have_begun_anew(connection)

    def check_constraints(self, connection: Any) -> None:
        if libpq.is_possible(connection):
            libpq.execute(connection, _CHECK_CONSTRAINTS, ())
        else:
            super().check_constraints(connection)

    def has_lost_statements(self, error: BaseException) -> bool:
        return _sqlstate(error) == "26000"

    def read_settings(self, connection: Any) -> tuple[str, ...]:
        each = ", ".join(f"current_setting('{name}')" for name in _SETTINGS)
        return tuple(fetch(connection, f"SELECT {each}")[0])

    def write_settings(self, connection: Any, values: tuple[str, ...]) -> None:
        is_local = connection.in_atomic_block
        each = ", ".join(f"set_config('{name}', %s, {is_local})" for name in _SETTINGS)
        execute(connection, f"SELECT {each}", values)

    def advance_sequences(self, connection: Any, tables: Sequence[str]) -> list[str]:
        highest = " UNION ALL ".join(f"SELECT '{t}', (SELECT max(id) FROM {t})" for t in tables)
        question = (
            f"SELECT name, sequence, highest FROM ({highest}) AS listed (name, highest), "
            "pg_get_serial_sequence(name, 'id') AS sequence "
            "WHERE CASE WHEN has_sequence_privilege(sequence, 'SELECT, USAGE') "
            "THEN COALESCE(pg_sequence_last_value(sequence::regclass), 0) < highest END"
        )
        behind = fetch(connection, question)
        for _, sequence, last in behind:
            execute(connection, "SELECT setval(%s::regclass, %s)", (sequence, last))
        return [name for name, *_ in behind]

    def fetch_often(self, connection: Any, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        connection.close_if_health_check_failed()  # A new session would have none of the plans.
        if libpq.is_possible(connection) and once_per_session(connection, _read_session).prepares:
            return plans.fetch(connection, sql, params)
        return super().fetch_often(connection, sql, params)

    def insert(
        self,
        connection: Any,
        table: str,
        columns: str,
        rows: Sequence[Sequence[Any]],
        *,
        stamped: bool = False,
    ) -> None:
        if len(rows) < _WORTH_ARRAYS:
            super().insert(connection, table, columns, rows, stamped=stamped)
            return
        selected, params = arrays.by_column(rows)
        selected += f", {self.now}" if stamped else ""
        sql = f"INSERT INTO {table} ({self.columns(columns)}) SELECT {selected}"
        execute_hot(connection, sql, params)

    def insert_dedup(
        self, connection: Any, rows: Sequence[DedupRow], shared: Shared, timeout: float
    ) -> bool:
        session = once_per_session(connection, _read_session)
        direct = libpq.is_possible(connection)
        params: tuple[Any, ...]
        if len(rows) > 1:
            selected, own = arrays.by_column(rows)
            sql, params = _dedup_insert(session, timeout, selected), (*own, *shared, len(rows))
        else:
            sql, params = _dedup_insert(session, timeout, as_script=direct), rows[0] + shared
        return (libpq.execute if direct else execute)(connection, sql, params) == 1

    def commit_and_chain(self, connection: Any, ahead: Ahead) -> Chain:
        if not libpq.is_possible(connection):
            return Chain.UNSUPPORTED
        session = once_per_session(connection, _read_session)
        insert = _dedup_insert(session, ahead.timeout, as_script=True, lock_wait=_LOCK_WAIT_AHEAD)
        ending = "COMMIT AND CHAIN;"
        for name in connection.savepoint_ids[-1:]:  # A test's transaction is around it.
            ending = f'{_CHECK_CONSTRAINTS}; RELEASE "{name}"; SAVEPOINT "{name}";'
        script, params = f"{ending} {insert}", ahead.row + ahead.shared
        added = libpq.run_script(connection, script, params, must_succeed=ending.count(";"))
        return Chain.BEGUN if added == 1 else Chain.NOT_BEGUN

    def table_of(self, values: Sequence[int]) -> str:
        return f"unnest('{{{numbers(values)}}}'::bigint[]) AS listed (n)"

    def look_up(self, select: str, column: str, values: Iterable[int]) -> str:
        # Given a long IN and stale statistics, the planner would read the whole table.
        each = f"LATERAL ({select} {column} = listed.n OFFSET 0) AS found"
        return f"SELECT found.* FROM {self.table_of(list(values))}, {each}"

    def number_rows(self, ids: Sequence[int], first: int) -> tuple[str, str]:
        return f"{first - 1:d} + listed.place", (
            f"FROM unnest('{{{numbers(ids)}}}'::bigint[]) WITH ORDINALITY AS listed (row_id, place)"
            f" WHERE id = listed.row_id AND id BETWEEN {min(ids):d} AND {max(ids):d}"
        )
