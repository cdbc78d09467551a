"""MySQL and MariaDB. Limits are set for the session, so they have to be undone."""

import math
import socket
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from django.db import DatabaseError, Error

from streams_app.core.chunks import MIB
from streams_app.core.operating_system import keep_alive
from streams_app.db.dialect import (
    CONNECT_TIMEOUT,
    DEDUP_COLUMNS,
    LOCK_WAIT,
    PROCESSED,
    Ahead,
    Chain,
    DedupRow,
    Dialect,
    Shared,
    idle_limit,
    once_per_session,
    session_values,
    socket_of,
)
from streams_app.db.statements import execute, fetch, insert_rows

_LOCK_CODES = (1205, 1213, 1020)
_RUN_AGAIN_CODES = (1213, 1020)
_SETUP_CODES = (1142, 1143, 1146, 1054)
_LONGEST_IDLE = 31_536_000


def _code(error: BaseException) -> object:
    return error.args[0] if isinstance(error, DatabaseError) and error.args else None


class _Limits:
    """A session's limits on idling and on waiting for a lock: the user's, and those in force."""

    def __init__(self, connection: Any) -> None:
        # MySQL cannot limit an idle transaction alone.
        idle = "idle_transaction_timeout" if connection.mysql_is_mariadb else "wait_timeout"
        self.names = (idle, "innodb_lock_wait_timeout")
        (row,) = fetch(connection, "SELECT @@session.{}, @@session.{}".format(*self.names))
        self.users = self.current = (int(row[0]), int(row[1]))

    def set(self, connection: Any, idle: int, lock: int) -> None:
        if (idle, lock) != self.current:
            execute(connection, "SET SESSION {} = %s, {} = %s".format(*self.names), (idle, lock))
            self.current = (idle, lock)


def _limit(connection: Any, timeout: float, lock: int | None) -> None:
    limits = once_per_session(connection, _Limits)
    idle = min(math.ceil(idle_limit(timeout, limits.users[0])), _LONGEST_IDLE)
    limits.set(connection, idle, lock or limits.users[1])


def _read_session_id(connection: Any) -> tuple[int, int]:
    """With its server. The driver's `thread_id()` may be a proxy's number for another session."""
    ((number, server),) = fetch(connection, f"SELECT CONNECTION_ID(), {MySQL.server}")
    return number, server


def _read_descriptor(connection: Any) -> int:
    session = connection.connection
    return int(getattr(session, "_sock", session).fileno())  # PyMySQL has the former.


def _socket(connection: Any) -> socket.socket:
    """mysqlclient will not tell its descriptor while another thread runs a statement."""
    return socket_of(once_per_session(connection, _read_descriptor))


def table_charsets(connection: Any) -> set[str]:
    """Of our tables or, before they exist, the one that they would get."""
    question = (
        "SELECT DISTINCT character_set_name FROM information_schema.columns "
        "WHERE table_schema = DATABASE() AND table_name LIKE %s AND data_type = 'varchar'"
    )
    rows = fetch(connection, question, ["streams\\_app\\_%"])
    return {name for (name,) in rows or fetch(connection, "SELECT @@character_set_database")}


class MySQL(Dialect):
    server_clock = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    # A UUID ends in a number that is drawn when the server starts, and in its hardware address.
    server = "CRC32(CONCAT(SUBSTRING(UUID(), 20), @@server_id))"
    can_return_from_update = False
    quote = "`"
    concatenation = "CONCAT({}, {})"
    # Escaping can make an entry six times as long, and packets over 16 MB are refused by default.
    largest_stored_entry = 2 * MIB

    def name(self, connection: Any) -> str:
        return fetch(connection, "SELECT DATABASE()")[0][0]

    def connection_options(self) -> dict[str, Any]:
        return {"connect_timeout": CONNECT_TIMEOUT}

    def begin_session(self, connection: Any, *, writes: bool) -> None:
        # A proxy keeps a client to one session once it has set a variable.
        execute(connection, "SET @streams_app = 1")
        once_per_session(connection, _read_session_id)
        with _socket(connection) as link:
            keep_alive(link)

    def is_waiting(self, connection: Any) -> bool:
        """The drivers cannot tell."""
        return True

    def free_connections(self, connection: Any) -> int | None:
        (limits,) = fetch(connection, "SELECT @@max_connections, @@max_user_connections")
        ((_, in_use),) = fetch(connection, "SHOW STATUS LIKE 'Threads_connected'")
        return min(int(limits[0]) - int(in_use), int(limits[1]) or int(limits[0]))

    def may_write(self, connection: Any, table: str) -> bool:
        # A managed reader, such as Aurora's, has only the second of these set.
        flags = fetch(connection, "SELECT @@global.read_only, @@global.innodb_read_only")[0]
        if any(str(flag) not in ("0", "OFF") for flag in flags):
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
        number, server = session_values(connection).get(_read_session_id, (0, None))
        with suppress(OSError), _socket(connection) as link:
            link.shutdown(socket.SHUT_RDWR)
        # The server does not notice the closed socket while it runs a statement.
        with closing(connection.get_new_connection(connection.get_connection_params())) as other:
            (cursor := other.cursor()).execute(f"SELECT {self.server}")
            if cursor.fetchone()[0] == server:  # After a failover, the number is another's.
                cursor.execute(f"KILL {number:d}")

    def read_settings(self, connection: Any) -> tuple[str, ...]:
        return tuple(fetch(connection, "SELECT DATABASE()")[0])

    def write_settings(self, connection: Any, values: tuple[str, ...]) -> None:
        execute(connection, f"USE {connection.ops.quote_name(values[0])}".replace("%", "%%"))

    def set_limits(self, connection: Any, timeout: float) -> None:
        _limit(connection, timeout, LOCK_WAIT * 3)

    def restore_lock_wait(self, connection: Any) -> None:
        limits = once_per_session(connection, _Limits)
        limits.set(connection, limits.current[0], limits.users[1])

    def restore_session(self, connection: Any) -> None:
        if limits := session_values(connection).get(_Limits):
            limits.set(connection, *limits.users)

    def limit_lock_wait(self, connection: Any) -> str:
        limits = once_per_session(connection, _Limits)
        limits.set(connection, limits.current[0], LOCK_WAIT)
        return "TRUE"

    def insert_dedup(
        self, connection: Any, rows: Sequence[DedupRow], shared: Shared, timeout: float
    ) -> bool:
        _limit(connection, timeout, None if connection.mysql_is_mariadb else LOCK_WAIT)
        inserted = super().insert_dedup(connection, rows, shared, timeout)
        self.restore_lock_wait(connection)
        return inserted

    def commit_and_chain(self, connection: Any, ahead: Ahead) -> Chain:
        """It saves the two round trips that switch autocommit on and off again.

        The last event's outcome waits for this, and MySQL would wait a whole second for a rival.
        """
        if connection.savepoint_ids or not connection.mysql_is_mariadb:
            return Chain.UNSUPPORTED
        connection._commit()
        with suppress(Error):
            _limit(connection, ahead.timeout, None)
            if insert_rows(connection, self._insert_within(0), [ahead.row + ahead.shared]):
                return Chain.BEGUN
        return Chain.NOT_BEGUN

    def _dedup_template(self, connection: Any) -> str:
        return self._insert_within(LOCK_WAIT if connection.mysql_is_mariadb else None)

    def _insert_within(self, seconds: int | None) -> str:
        insert = f"INSERT IGNORE INTO {PROCESSED} ({self.columns(DEDUP_COLUMNS)}) VALUES {{}}"
        limit = f"SET STATEMENT innodb_lock_wait_timeout = {seconds} FOR"
        return insert if seconds is None else f"{limit} {insert}"
