"""MySQL and MariaDB. Only MariaDB can limit one statement's wait, or an idle transaction."""

import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from django.db import DatabaseError

from streams_app.core.chunks import MIB
from streams_app.db.dialect import (
    DEDUP_COLUMNS,
    LOCK_WAIT,
    PROCESSED,
    DedupRow,
    Dialect,
    Shared,
    idle_limit,
    once_per_session,
)
from streams_app.db.statements import execute, fetch

_LOCK_CODES = (1205, 1213, 1020)
_RUN_AGAIN_CODES = (1213, 1020)
_SETUP_CODES = (1142, 1143, 1146, 1054)
_LONGEST_IDLE = 31_536_000


def _code(error: BaseException) -> object:
    return error.args[0] if isinstance(error, DatabaseError) and error.args else None


class _IdleLimit:
    """A session's `idle_transaction_timeout`: the user's, and the one in force."""

    def __init__(self, connection: Any) -> None:
        (row,) = fetch(connection, "SELECT @@session.idle_transaction_timeout")
        self.users = self.current = int(row[0])

    def set(self, connection: Any, seconds: int) -> None:
        if seconds != self.current:
            execute(connection, f"SET SESSION idle_transaction_timeout = {seconds:d}")
            self.current = seconds


class MySQL(Dialect):
    now = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    quote = "`"
    # Escaping can make an entry six times as long, and packets over 16 MB are refused by default.
    largest_stored_entry = 2 * MIB

    def may_write(self, connection: Any, table: str) -> bool:
        if fetch(connection, "SELECT @@global.read_only NOT IN ('0', 'OFF')")[0][0]:
            return False
        try:
            execute(connection, f"INSERT INTO {table} SELECT * FROM {table} WHERE 0")
        except DatabaseError as error:
            if self.is_setup_error(error):
                return False
            raise
        return True

    def is_lock_error(self, error: BaseException) -> bool:
        return _code(error) in _LOCK_CODES

    def must_run_again(self, error: BaseException) -> bool:
        return _code(error) in _RUN_AGAIN_CODES

    def is_setup_error(self, error: BaseException) -> bool:
        return _code(error) in _SETUP_CODES

    def cut_off(self, connection: Any) -> None:
        with closing(connection.get_new_connection(connection.get_connection_params())) as other:
            other.query(f"KILL {connection.connection.thread_id():d}")

    def set_limits(self, connection: Any, timeout: float) -> None:
        if connection.mysql_is_mariadb:
            limit = once_per_session(connection, _IdleLimit)
            limit.set(connection, min(math.ceil(idle_limit(timeout, limit.users)), _LONGEST_IDLE))

    def restore_session(self, connection: Any) -> None:
        if connection.connection is not None and connection.mysql_is_mariadb:
            limit = once_per_session(connection, _IdleLimit)
            limit.set(connection, limit.users)

    def insert_dedup(
        self, connection: Any, rows: Sequence[DedupRow], shared: Shared, timeout: float
    ) -> bool:
        self.set_limits(connection, timeout)
        return super().insert_dedup(connection, rows, shared, timeout)

    def _dedup_template(self, connection: Any) -> str:
        insert = f"INSERT IGNORE INTO {PROCESSED} ({self.columns(DEDUP_COLUMNS)}) VALUES {{}}"
        if connection.mysql_is_mariadb:
            return f"SET STATEMENT innodb_lock_wait_timeout = {LOCK_WAIT} FOR {insert}"
        return insert
