"""Keep a frozen process from holding others up, and tell whether a transaction can commit."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import Error, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper as Connection

from streams_app.conf import get_settings
from streams_app.db.dialects import dialect_of

OWN_TIMEOUT = 5.0
"""Seconds that a transaction without user code may take."""
_DJANGOS_FILE = transaction.Atomic.__init__.__code__.co_filename
_PLAIN_COMMIT = Connection.commit


def take_write_lock(connection: Connection) -> None:
    dialect_of(connection).take_write_lock(connection)


def guard(connection: Connection, timeout: float = OWN_TIMEOUT) -> None:
    """Call this first in a transaction. One that belongs to the caller gets no limits."""
    if len(connection.atomic_blocks) == 1:
        dialect_of(connection).set_limits(connection, timeout)
    take_write_lock(connection)


@contextmanager
def guarded_transaction(alias: str) -> Iterator[None]:
    """A transaction that neither waits long for a frozen process nor, frozen, holds others up."""
    with restored_session(connections[alias]), transaction.atomic(using=alias):
        guard(connections[alias])
        yield


@contextmanager
def restored_session(connection: Connection) -> Iterator[None]:
    try:
        yield
    finally:
        if not connection.in_atomic_block:
            with suppress(Error):
                dialect_of(connection).restore_session(connection)


def transaction_is_doomed(connection: Connection) -> bool:
    if connection.needs_rollback or connection.closed_in_transaction:
        return True
    return dialect_of(connection).has_aborted(connection)


def may_commit_directly(connection: Any) -> bool:
    """Whether our own statement may commit an `atomic` block, which saves round trips.

    Not if other code acts at the end of each transaction: a middleware, an ORM cache, or a backend
    with a commit of its own. Monitors like Sentry only wrap Django's.
    """
    exit_code = getattr(transaction.Atomic.__exit__, "__code__", None)
    return (
        exit_code is not None
        and exit_code.co_filename == _DJANGOS_FILE
        and getattr(connection.commit, "__func__", None) is _PLAIN_COMMIT
        and getattr(connection._commit, "__func__", None) is vars(Connection)["_commit"]
        and not get_settings().middleware
    )
