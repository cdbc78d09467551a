"""Undo what user code has left on this thread's connections."""

from contextlib import suppress
from typing import Any

from django.db import connections

from streams_app.db.connections import close
from streams_app.db.dialect import once_per_session
from streams_app.db.dialects import DIALECTS, dialect_of
from streams_app.db.errors import DATABASE_ERRORS
from streams_app.errors import NotCommitted


class OpenTransactions:
    """Make one before user code runs. Our commit would only end a block that it has left open."""

    def __init__(self) -> None:
        self._depths = {c: len(c.atomic_blocks) for c in connections.all(initialized_only=True)}

    def roll_back_new(self) -> bool:
        """Return whether there were any."""
        found = False
        for connection in connections.all(initialized_only=True):
            depth = self._depths.get(connection, 0)
            for block in connection.atomic_blocks[depth:][::-1]:
                block.__exit__(NotCommitted, None, None)
                found = True
            if not depth and has_left_autocommit(connection):
                close(connection)
                found = True
        return found


def has_left_autocommit(connection: Any) -> bool:
    if connection.connection is None or not connection.settings_dict["AUTOCOMMIT"]:
        return False
    dialect = DIALECTS.get(connection.vendor)
    return not connection.autocommit or bool(dialect and dialect.is_in_transaction(connection))


def remember_settings(connection: Any) -> tuple[str, ...]:
    """The role, schema and so on that the session had before any user code."""
    return once_per_session(connection, dialect_of(connection).read_settings)


def put_settings_back(connection: Any) -> None:
    """Inside a transaction, only until that ends."""
    if connection.connection is not None:
        dialect_of(connection).write_settings(connection, remember_settings(connection))


def has_other_settings(connection: Any) -> bool:
    with suppress(*DATABASE_ERRORS):
        if connection.connection is not None and connection.vendor in DIALECTS:
            return dialect_of(connection).read_settings(connection) != remember_settings(connection)
    return False
