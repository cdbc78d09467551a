"""Run a handler so that its writes and the receipts commit together, or not at all."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

from asgiref.sync import async_to_sync
from django.db import OperationalError, connections, transaction

from streams_app import instrumentation
from streams_app.consuming import lines, receipts
from streams_app.consuming.activity import Activity, Running
from streams_app.consuming.delivery import Delivery
from streams_app.consuming.failure import Failure
from streams_app.declarations import Group, Handler
from streams_app.errors import NotCommitted
from streams_app.publishing.outbox import handler_alias
from streams_app.storage import sql
from streams_app.storage.databases import (
    DATABASE_ERRORS,
    close_connections,
    is_lock_error,
    is_sqlite_busy,
)

logger = logging.getLogger("streams_app")

USER_ERRORS = (Exception, SystemExit, asyncio.CancelledError)
_RECEIPT_TRIES = 6


class AlreadyApplied(Exception):
    """At least one of the business IDs has a receipt. Nothing was run."""


class RivalBusy(Exception):
    """Another transaction is applying one of the business IDs right now. Nothing was run."""


class HandlerFailed(Exception):
    def __init__(self, error: BaseException) -> None:
        self.error = error


class ConnectionLost(OperationalError):
    """The database went away under a handler, which is not the event's fault."""

    def __init__(self, error: BaseException) -> None:
        super().__init__("the connection to the database was lost while a handler ran")
        self.error = error


def call_user_code(running: Running, function: Callable[..., Any], *arguments: Any) -> None:
    token = handler_alias.set(running.deliveries[0].group.options.using)
    try:
        result = function(*arguments)
        if result is not None and inspect.isawaitable(result):
            running.coroutine = result
            # Django's async ORM calls come back to this thread, and so to its transaction.
            async_to_sync(_wait_for)(result)
    finally:
        handler_alias.reset(token)


async def _wait_for(awaitable: Any) -> None:
    await awaitable


def require_committable(connection: Any) -> None:
    if sql.transaction_is_doomed(connection):
        raise NotCommitted(
            "The handler returned, but its transaction cannot commit. It may have swallowed a "
            "database error: put the statement that can fail in its own transaction.atomic()."
        )


def log_hook_failure(running: Running, error: BaseException) -> None:
    text = Failure.of(error, running.deliveries[0]).traceback
    logger.error("%s committed, but its on_commit hook failed:\n%s", running.handler.name, text)


class Executor:
    def __init__(self, group: Group, activity: Activity, worker: str) -> None:
        self.group = group
        self.alias = group.options.using
        self.activity = activity
        self.worker = worker

    def execute(self, handler: Handler, deliveries: Sequence[Delivery]) -> None:
        # Otherwise the unique index decides. It cannot see a receipt under a handler's old types.
        if handler.once_per is not None or not handler.atomic:
            row = deliveries[0].row
            if not (row and row.apply_anyway) and receipts.find(self.group, deliveries):
                raise AlreadyApplied
        thread = threading.get_ident()
        running = self.activity.running[thread] = Running(handler, deliveries, self.worker)
        try:
            if handler.atomic:
                self._in_transaction(running)
            else:
                self._without_transaction(running)
        finally:
            del self.activity.running[thread]
            if running.abandoned:
                # The watchdog is ending the process, and may not have stored the event. Going on
                # from here would acknowledge it.
                threading.Event().wait()

    def _call(self, running: Running) -> None:
        handler, deliveries = running.handler, running.deliveries
        events = [delivery.event() for delivery in deliveries]
        parents = [d.message.traceparent for d in deliveries if d.message]
        with instrumentation.handler_span(self.group.name, events, parents):
            call_user_code(running, handler.function, events if handler.batch else events[0])

    def _in_transaction(self, running: Running) -> None:
        connection: Any = connections[self.alias]
        deliveries, row = running.deliveries, running.deliveries[0].row
        committed: list[None] = []
        in_test_transaction = connection.in_atomic_block
        session = None
        try:
            with transaction.atomic(using=self.alias):
                # First in line, because a failing hook raises after the commit.
                connection.on_commit(lambda: committed.append(None))
                timeout = running.handler.timeout
                if not receipts.write(connection, deliveries, timeout, running.do_chores):
                    if not (row and row.apply_anyway):
                        raise AlreadyApplied
                    sql.restore_lock_wait(self.alias)
                running.do_chores()
                session, connection.errors_occurred = connection.connection, False
                self._call(running)
                require_committable(connection)
                if connection.errors_occurred and not receipts.find(self.group, deliveries):
                    raise NotCommitted("The database rolled back in the middle of the handler.")
                if in_test_transaction:
                    connection.check_constraints()
                if running.abandoned:
                    raise lines.Superseded
                if row is not None:
                    lines.finish(row)
        except (AlreadyApplied, lines.Superseded):
            raise
        except USER_ERRORS as error:
            if committed:
                log_hook_failure(running, error)
            elif session is not None:
                raise blame(self.alias, error, session) from error
            elif is_lock_error(error) and not is_sqlite_busy(error):
                raise RivalBusy from error
            else:
                raise

    def _without_transaction(self, running: Running) -> None:
        deliveries, row = running.deliveries, running.deliveries[0].row
        sql.forget_session_limits(self.alias)
        running.do_chores()
        try:
            self._call(running)
        except USER_ERRORS as error:
            raise blame(self.alias, error, None) from error
        running.deadline = float("inf")
        # The work is done and cannot be undone, so it is worth some patience not to repeat it.
        for tries_left in reversed(range(_RECEIPT_TRIES)):
            try:
                with sql.guarded_transaction(self.alias):
                    receipts.write(connections[self.alias], deliveries, idle=5)
                break
            except DATABASE_ERRORS:
                if not tries_left:
                    raise
                close_connections()
                self.activity.stopping.wait(_RECEIPT_TRIES - 1 - tries_left)
        if row is not None:
            lines.finish(row)


def blame(alias: str, error: BaseException, session: Any) -> BaseException:
    """Tell a failure of the database from a failure of the user code that had `session` open."""
    connection = connections[alias]
    if is_sqlite_busy(error):
        raise error
    current = connection.connection
    if session is not None:
        # After a failed rollback Django closes the connection, and may have opened another.
        lost = current is not session or not connection.is_usable()
    else:
        lost = isinstance(error, DATABASE_ERRORS) and (
            current is None or not connection.is_usable()
        )
    return ConnectionLost(error) if lost else HandlerFailed(error)
