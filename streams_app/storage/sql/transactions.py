"""Keep a frozen process from holding others up, and tell whether a transaction can commit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import Error, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper as Connection

from streams_app.models import Lease
from streams_app.storage.sql.statements import execute

LOCK_WAIT = 1
"""Seconds that a worker waits for a rival's lock before it turns to other events."""


def take_write_lock(connection: Connection) -> None:
    """SQLite waits for the lock on a transaction's first statement, but fails on an upgrade."""
    if connection.vendor == "sqlite":
        execute(connection, f"UPDATE {Lease._meta.db_table} SET id = id WHERE 0")


def idle_milliseconds(seconds: float) -> int:
    # The margin lets a live worker's own watchdog act, and report, first.
    return min(math.ceil(seconds * 1000) + 2000, 2**31 - 1)


def idle_limit(seconds: float) -> str:
    limit = idle_milliseconds(seconds)
    return f"set_config('idle_in_transaction_session_timeout', '{limit}', true)"


def limit_mariadb_idle(connection: Any, seconds: float) -> None:
    wanted = (connection.connection, min(math.ceil(seconds) + 2, 31_536_000))
    if connection.mysql_is_mariadb and getattr(connection, "streams_idle", None) != wanted:
        execute(connection, f"SET SESSION idle_transaction_timeout = {wanted[1]}")
        connection.streams_idle = wanted


def with_lock_limit(connection: Any, statement: str) -> str:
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
                execute(connection, f"SELECT {idle_limit(idle)}, {limit_wait}")
            elif connection.vendor == "mysql" and outermost:
                limit_mariadb_idle(connection, idle)
            take_write_lock(connection)
            yield
    finally:
        if outermost:
            with suppress(Error):
                forget_session_limits(alias)


def restore_lock_wait(alias: str) -> None:
    """Let user code inside a guarded transaction wait for locks as it usually would."""
    if connections[alias].vendor == "postgresql":
        execute(connections[alias], "SET LOCAL lock_timeout TO DEFAULT")


def forget_session_limits(alias: str) -> None:
    """Undo MariaDB's session-wide idle limit before user code runs outside our transactions."""
    connection: Any = connections[alias]
    if getattr(connection, "streams_idle", None):
        execute(connection, "SET SESSION idle_transaction_timeout = DEFAULT")
        connection.streams_idle = None


def transaction_is_doomed(connection: Connection) -> bool:
    if connection.needs_rollback or connection.closed_in_transaction:
        return True
    in_error = 3
    return (
        connection.vendor == "postgresql"
        and connection.connection.info.transaction_status == in_error
    )
