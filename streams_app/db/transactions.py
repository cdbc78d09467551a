"""Keep a frozen process from holding others up, and tell whether a transaction can commit."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from django.db import Error, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper as Connection

from streams_app.conf import get_settings
from streams_app.db.dialects import dialect_of

OWN_TIMEOUT = 5.0
"""Seconds that a transaction without user code may take."""
_DJANGOS_FILE = transaction.Atomic.__init__.__code__.co_filename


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


def may_commit_directly() -> bool:
    """Whether a statement may carry the COMMIT of its `atomic` block, which saves a round trip.

    Not if other code acts at the end of each transaction: a middleware, or an ORM cache.
    """
    exit_code = getattr(transaction.Atomic.__exit__, "__code__", None)
    is_djangos = exit_code is not None and exit_code.co_filename == _DJANGOS_FILE
    return is_djangos and not get_settings().middleware
