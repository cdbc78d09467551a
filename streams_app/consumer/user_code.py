"""Call a handler or its `on_dead`: in a fresh context, under a deadline, and in a transaction."""

import asyncio
import inspect
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from contextvars import Context
from typing import Any, NamedTuple

from asgiref.sync import async_to_sync
from django.core.cache import caches
from django.db import OperationalError, connections, transaction

from streams_app.consumer.delivery import Run
from streams_app.consumer.failure import Failure
from streams_app.core import context, middleware
from streams_app.db.connections import close, close_connections
from streams_app.db.errors import DATABASE_ERRORS
from streams_app.db.sqlite import is_busy
from streams_app.db.transactions import transaction_is_doomed
from streams_app.errors import NotCommitted, Superseded
from streams_app.outbox.write import handler_alias, handler_published

logger = logging.getLogger("streams_app")

USER_ERRORS = (Exception, SystemExit, asyncio.CancelledError)
DISCONNECTS_BEFORE_FAILURE = 3
QUICK = 0.005
"""Seconds. A slower handler gains little from a lazy commit, and would cost more to run again."""
Commit = Callable[[Any, ExitStack], bool]
_CANNOT_COMMIT = (
    "The handler returned, but its transaction cannot commit. It may have swallowed a "
    "database error: put the statement that can fail in its own transaction.atomic()."
)
_CLOSED = (
    "The handler called connection.close() or connections.close_all(), which rolled its "
    "transaction back. Remove the call, or give the handler atomic=False."
)
_HOOK_FAILED = "%s committed, but then an on_commit hook or a middleware failed:\n%s"


class UserCodeFailed(Exception):
    def __init__(self, error: BaseException) -> None:
        self.error = error


class Abandoned(BaseException):
    """The watchdog has taken a call's events away, so its thread must do nothing more."""


class Call:
    deadline = math.inf
    """Set when user code starts. A wait for the database before that is not its time."""
    awaitable: Any = None
    task: "asyncio.Task[Any] | None" = None
    submitted_at = math.inf
    """When it was given to the event loop."""
    abandoned = False

    def __init__(self, run: Run, *, is_on_dead: bool = False) -> None:
        assert run[0].handler is not None
        self.run = run
        self.handler = run[0].handler
        self.is_on_dead = is_on_dead
        self.thread = threading.current_thread()
        self.events = [delivery.event() for delivery in run]

    def through_middleware(self, function: Callable[[], None]) -> None:
        context.set_causes(self.events)
        messages = [delivery.message for delivery in self.run if delivery.message]
        given = middleware.HandlerRun(self.run[0].group.name, self.events, messages)
        middleware.call(middleware.installed().handle, given, function)

    def invoke(self, function: Callable[..., Any], *arguments: Any) -> None:
        result = function(*arguments)
        if result is not None and inspect.isawaitable(result):
            self.awaitable, self.submitted_at = result, time.monotonic()
            # Django's async ORM calls come back to this thread, and so to its transaction.
            async_to_sync(self._await)()

    async def _await(self) -> None:
        self.task = asyncio.current_task()
        if not self.abandoned:
            await self.awaitable


class OwnWrites(NamedTuple):
    """What commits together with user code."""

    first: Callable[[Any], object]
    are_intact: Callable[[], object]
    """MySQL rolls a whole transaction back on a deadlock, and user code may swallow the error."""
    last: Callable[[], object] = tuple
    commit_lazily: Commit | None = None
    begun: ExitStack | None = None
    """An open `atomic` block in which `first` is done."""


def _keep_open() -> None:
    """Stands in for what `close_old_connections()` calls, which would close a transaction."""


def _base_context(alias: str) -> Context:
    base = Context()
    base.run(handler_alias.set, alias)
    # Django keeps cache clients in the context, so each event would otherwise connect anew.
    for name in caches.settings:
        with suppress(Exception):
            base.run(caches.__getitem__, name)
    return base


def _require_committable(connection: Any, call: Call, writes: OwnWrites, *, nested: bool) -> None:
    if transaction_is_doomed(connection):
        raise NotCommitted(_CANNOT_COMMIT)
    if connection.errors_occurred and not writes.are_intact():
        raise NotCommitted("The database rolled back in the middle of the handler.")
    if nested and connection.features.can_defer_constraint_checks:
        connection.check_constraints()
    if call.abandoned:
        raise Abandoned


def _may_be_undone(connection: Any, call: Call) -> bool:
    """Not if anything acts on the commit. One hook is always there, which is ours."""
    seconds = time.monotonic() - (call.deadline - call.handler.timeout)
    is_heard = len(connection.run_on_commit) > 1 or handler_published.get()
    return not is_heard and seconds <= QUICK


def _log_late_error(call: Call, error: BaseException) -> None:
    logger.error(_HOOK_FAILED, call.handler.name, Failure.of(error, *call.run).traceback)


class Caller:
    """Raises `UserCodeFailed` for the code's own errors, and a database error for an outage."""

    def __init__(self, alias: str, show_deadline: Callable[[float], object] = id) -> None:
        self.alias = alias
        self.show_deadline = show_deadline
        self.current: Call | None = None
        self._lock = threading.Lock()
        self._context: Context | None = None
        self._disconnects: Counter[str] = Counter()

    def call(self, call: Call, function: Callable[[], None], writes: OwnWrites | None) -> None:
        """Without `writes` there is no transaction."""
        if self._context is None:  # Made late, because asgiref ties its values to a thread.
            self._context = _base_context(self.alias)
        self.current = call
        try:
            if writes is None:
                self._context.copy().run(self._in_autocommit, call, function)
            else:
                self._context.copy().run(self._in_transaction, call, function, writes)
        finally:
            with self._lock:
                self.current = None
            self.show_deadline(0.0)
            if call.abandoned:
                raise Abandoned

    def abandon(self, call: Call) -> bool:
        """From another thread. False if the call has ended meanwhile."""
        with self._lock:
            if self.current is call:
                self.current, call.abandoned = None, True
                self.show_deadline(0.0)
            return call.abandoned

    def _start_clock(self, call: Call) -> None:
        call.deadline = time.monotonic() + call.handler.timeout
        self.show_deadline(call.deadline)

    def _in_transaction(self, call: Call, function: Callable[[], None], writes: OwnWrites) -> None:
        connection: Any = connections[self.alias]
        nested, committed = connection.in_atomic_block and not writes.begun, list[None]()
        session, closed_by_user = None, False
        connection.close_if_unusable_or_obsolete = _keep_open

        def run_and_commit() -> None:
            nonlocal closed_by_user
            # The middleware sees the commit, unless it has opened a block of its own inside ours.
            is_last = len(connection.atomic_blocks) == depth
            with open_block.pop_all() if is_last else nullcontext() as block:
                try:
                    function()
                finally:
                    closed_by_user = connection.closed_in_transaction
                _require_committable(connection, call, writes, nested=nested)
                writes.last()
                commit = writes.commit_lazily if _may_be_undone(connection, call) else None
                if commit and block and not nested and commit(connection, block):
                    committed.append(None)

        try:
            with writes.begun or ExitStack() as open_block:
                if not writes.begun:
                    open_block.enter_context(transaction.atomic(using=self.alias))
                # Ahead of the user's hooks, because a failing one raises after the commit.
                connection.on_commit(lambda: committed.append(None))
                if not writes.begun:
                    writes.first(connection)
                session, connection.errors_occurred = connection.connection, False
                handler_published.set(set())
                depth = len(connection.atomic_blocks)
                self._start_clock(call)
                call.through_middleware(run_and_commit)
            if not committed and not nested:
                raise NotCommitted("A middleware rolled the handler's transaction back.")
        except USER_ERRORS as error:
            if committed:
                _log_late_error(call, error)
            elif session is None or isinstance(error, Superseded):
                raise
            elif closed_by_user:
                raise UserCodeFailed(NotCommitted(_CLOSED)) from error
            else:
                raise self.classify(call.run, error, session) from error
        finally:
            del connection.close_if_unusable_or_obsolete

    def _in_autocommit(self, call: Call, function: Callable[[], None]) -> None:
        connection: Any = connections[self.alias]
        nested, done = connection.in_atomic_block, False

        def run() -> None:
            nonlocal done
            function()
            done = connection.in_atomic_block == nested

        try:
            try:
                self._start_clock(call)
                call.through_middleware(run)
            finally:
                if left_open := not (nested or connection.autocommit or not connection.connection):
                    close(connection)
            if left_open:
                raise NotCommitted("The handler switched autocommit off, and left it off.")
        except USER_ERRORS as error:
            if not done or left_open:
                raise self.classify(call.run, error) from error
            _log_late_error(call, error)

    def classify(self, run: Run, error: BaseException, session: Any = None) -> BaseException:
        """Tell an outage from a failure of the user code that had `session` open."""
        connection = connections[self.alias]
        if is_busy(error):
            raise error
        if session is None:
            lost = isinstance(error, DATABASE_ERRORS) and (
                connection.connection is None or not connection.is_usable()
            )
        else:
            # After a failed rollback Django closes the connection, and may have opened another.
            lost = connection.connection is not session or not connection.is_usable()
        if not lost:
            return UserCodeFailed(error)
        # An outage uses no attempt, but code that kills its own connection must not loop. If the
        # database is really down, the halves of a batch will find that out.
        if len(self._disconnects) > 1000:
            self._disconnects.clear()
        self._disconnects[run[0].identity] += len(run) == 1
        if len(run) == 1 and self._disconnects[run[0].identity] < DISCONNECTS_BEFORE_FAILURE:
            return OperationalError("the connection to the database was lost while a handler ran")
        close_connections()
        return UserCodeFailed(error)
