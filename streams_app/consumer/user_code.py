"""Call a handler or its `on_dead`: in a fresh context, under a deadline, and in a transaction."""

import asyncio
import inspect
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import Context
from typing import Any, NamedTuple

from asgiref.sync import async_to_sync
from django.core.cache import caches
from django.db import OperationalError, connections, transaction

from streams_app.consumer.delivery import Run
from streams_app.consumer.failure import Failure
from streams_app.core import context, middleware
from streams_app.core.callbacks import noop, reraise_interruption
from streams_app.db import leftovers
from streams_app.db.connections import close, close_connections
from streams_app.db.dialects import dialect_of
from streams_app.db.errors import DATABASE_ERRORS
from streams_app.db.leftovers import OpenTransactions
from streams_app.db.sqlite import is_busy
from streams_app.db.transactions import transaction_is_doomed
from streams_app.errors import Abandoned, InvalidEvent, NotCommitted, SessionAltered, Superseded
from streams_app.outbox.write import handler_alias

logger = logging.getLogger("streams_app")

DISCONNECTS_BEFORE_FAILURE = 3
_CANNOT_COMMIT = (
    "The handler returned, but its transaction cannot commit. It may have swallowed a "
    "database error: put the statement that can fail in its own transaction.atomic()."
)
_CLOSED = (
    "The handler called connection.close() or connections.close_all(), which rolled its "
    "transaction back. Remove the call, or give the handler atomic=False."
)
_LEFT_OPEN = (
    "The handler, or a middleware, left a transaction open: it entered transaction.atomic() and "
    "never left it, switched autocommit off, or sent BEGIN. That transaction was rolled back."
)
_HOOK_FAILED = "%s committed, but then an on_commit hook or a middleware failed:\n%s"


class UserCodeFailed(Exception):
    def __init__(self, error: BaseException) -> None:
        self.error = error


def _leaving_nothing_open(function: Callable[..., None], *arguments: Any) -> None:
    transactions = OpenTransactions()
    try:
        function(*arguments)
    finally:
        left_open = transactions.roll_back_new()
    if left_open:
        raise NotCommitted(_LEFT_OPEN)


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
        try:
            self.events = [delivery.event() for delivery in run]
        except InvalidEvent as error:  # A validator that accepted the same data before.
            raise UserCodeFailed(error) from error

    @property
    def seconds(self) -> float:
        """Since user code started."""
        return time.monotonic() - (self.deadline - self.handler.timeout)

    def through_middleware(self, function: Callable[[], None]) -> None:
        context.set_causes(self.events)
        messages = [delivery.message for delivery in self.run if delivery.message]
        given = middleware.HandlerRun(self.run[0].group.name, self.events, messages)
        if wrappers := middleware.installed().handle:
            _leaving_nothing_open(middleware.call, wrappers, given, function)
        else:
            function()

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

    before_handler: Callable[[Any], object]
    are_intact: Callable[[], object]
    """MySQL rolls a whole transaction back on a deadlock, and user code may swallow the error."""
    before_commit: Callable[[], object] = noop
    commit: Callable[[Any, ExitStack], bool] | None = None
    """Is given the open `atomic` block. Returns False to leave the commit to that."""
    begun: ExitStack | None = None
    """An open `atomic` block in which `before_handler` is done."""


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
    if dialect_of(connection).is_in_transaction(connection) is False:
        raise NotCommitted("The handler ended its own transaction with COMMIT or ROLLBACK.")
    if connection.errors_occurred:
        leftovers.put_settings_back(connection)
        if not writes.are_intact():
            raise NotCommitted("The database rolled back in the middle of the handler.")
    if nested and connection.features.can_defer_constraint_checks:
        connection.check_constraints()
    if call.abandoned:
        raise Abandoned


def _log_late_error(call: Call, error: BaseException) -> None:
    logger.error(_HOOK_FAILED, call.handler.name, Failure.of(error, *call.run).traceback)


class Caller:
    """Raises `UserCodeFailed` for the code's own errors, and a database error for an outage."""

    def __init__(self, alias: str, show_deadline: Callable[[float], object] = noop) -> None:
        self.alias = alias
        self.show_deadline = show_deadline
        self.current: Call | None = None
        self.puts_settings_back = False
        """After every call. That takes a round trip, so it is done once it has been needed."""
        self._lock = threading.Lock()
        self._context: Context | None = None
        self._disconnects: Counter[str] = Counter()

    def call(self, call: Call, function: Callable[[], None], writes: OwnWrites | None) -> None:
        """Without `writes` there is no transaction."""
        if self._context is None:  # Made late, because asgiref ties its values to a thread.
            self._context = _base_context(self.alias)
        leftovers.remember_settings(connection := connections[self.alias])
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
            if self.puts_settings_back:
                leftovers.put_settings_back(connection)

    @contextmanager
    def noticing_altered_session(self) -> Iterator[None]:
        """A `SET ROLE` that outlasts its handler must not pass for a missing grant."""
        try:
            yield
        except DATABASE_ERRORS as error:
            connection = connections[self.alias]
            if self.puts_settings_back or not leftovers.has_other_settings(connection):
                raise
            logger.warning("A handler has changed its session's role, schema or other settings.")
            self.puts_settings_back = True
            close(connection)
            raise SessionAltered from error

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
        session, closed_by_user, before_hooks = None, False, None
        connection.close_if_unusable_or_obsolete = _keep_open

        def note_commit() -> None:
            nonlocal before_hooks
            committed.append(None)
            before_hooks = OpenTransactions()

        def run_handler() -> None:
            nonlocal closed_by_user
            try:
                function()
            finally:
                closed_by_user = connection.closed_in_transaction

        def run_and_commit() -> None:
            # The middleware sees the commit, unless it has opened a block of its own inside ours.
            is_last = len(connection.atomic_blocks) == depth
            with open_block.pop_all() if is_last else nullcontext() as block:
                _leaving_nothing_open(run_handler)
                _require_committable(connection, call, writes, nested=nested)
                writes.before_commit()
                # One hook is always there, which is ours. Others need Django's own commit.
                commit = writes.commit if len(connection.run_on_commit) == 1 else None
                if commit and block and not nested and commit(connection, block):
                    committed.append(None)

        try:
            with writes.begun or ExitStack() as open_block:
                if not writes.begun:
                    open_block.enter_context(transaction.atomic(using=self.alias))
                # Ahead of the user's hooks, because a failing one raises after the commit.
                connection.on_commit(note_commit)
                if not writes.begun:
                    writes.before_handler(connection)
                session, connection.errors_occurred = connection.connection, False
                depth = len(connection.atomic_blocks)
                self._start_clock(call)
                call.through_middleware(run_and_commit)
            if not committed and not nested:
                raise NotCommitted("A middleware rolled the handler's transaction back.")
        except BaseException as error:
            reraise_interruption(error)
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
            if before_hooks and before_hooks.roll_back_new():
                logger.error("An on_commit hook of %s left a transaction open.", call.handler.name)

    def _in_autocommit(self, call: Call, function: Callable[[], None]) -> None:
        done = False

        def run() -> None:
            nonlocal done
            _leaving_nothing_open(function)
            done = True

        try:
            self._start_clock(call)
            call.through_middleware(run)
        except BaseException as error:
            reraise_interruption(error)
            if not done:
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
