"""Call a handler or its `on_dead`: in a fresh context, under a deadline, and in a transaction."""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from contextvars import Context
from typing import Any, NamedTuple

from django.core.cache import caches
from django.db import DatabaseError, OperationalError, connections, transaction

from streams_app.consumer import event_loop
from streams_app.consumer.call import Call, Calls, UserCodeFailed
from streams_app.consumer.delivery import Run
from streams_app.consumer.failure import Failure
from streams_app.consumer.sync_code import Helpers, SyncCode
from streams_app.core import middleware
from streams_app.core.callbacks import noop, reraise_interruption
from streams_app.db import leftovers
from streams_app.db.connections import close
from streams_app.db.dialects import dialect_of
from streams_app.db.errors import DATABASE_ERRORS
from streams_app.db.leftovers import OpenTransactions
from streams_app.db.sqlite import is_busy
from streams_app.db.transactions import transaction_is_doomed
from streams_app.errors import Abandoned, NotCommitted, Superseded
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


def _leaving_nothing_open(function: Callable[..., None], *arguments: Any) -> None:
    transactions = OpenTransactions()
    try:
        function(*arguments)
    finally:
        left_open = transactions.roll_back_new()
    if left_open:
        raise NotCommitted(_LEFT_OPEN)


def _through_middleware(call: Call, function: Callable[[], None]) -> None:
    given = call.enter()
    if wrappers := middleware.installed().handle:
        _leaving_nothing_open(middleware.call, wrappers, given, function)
    else:
        function()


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


def _are_intact(connection: Any, writes: OwnWrites) -> bool:
    """Where an error leaves the transaction usable, the first look needs no settings put back."""
    if connection.vendor == "mysql":
        with suppress(DatabaseError):
            if writes.are_intact():
                return True
    leftovers.put_settings_back(connection)
    return bool(writes.are_intact())


def _require_committable(connection: Any, call: Call, writes: OwnWrites) -> None:
    if transaction_is_doomed(connection):
        raise NotCommitted(_CANNOT_COMMIT)
    if (dialect := dialect_of(connection)).is_in_transaction(connection) is False:
        raise NotCommitted("The handler ended its own transaction with COMMIT or ROLLBACK.")
    is_in_doubt = connection.errors_occurred or dialect.may_have_begun_anew(connection)
    if is_in_doubt and not _are_intact(connection, writes):
        raise NotCommitted("The transaction was rolled back in the middle of the handler.")
    if call.abandoned:
        raise Abandoned


def _log_late_error(call: Call, error: BaseException) -> None:
    logger.error(_HOOK_FAILED, call.handler.name, Failure.of(error, *call.run).traceback)


class Caller:
    """Raises `UserCodeFailed` for the code's own errors, and a database error for an outage."""

    def __init__(self, alias: str, calls: Calls | None = None) -> None:
        self.alias = alias
        self.calls = calls or Calls()
        self._local = threading.local()
        self._disconnects: Counter[str] = Counter()

    def _fresh_context(self) -> Context:
        if (base := getattr(self._local, "context", None)) is None:  # asgiref ties it to a thread.
            base = self._local.context = _base_context(self.alias)
        return base.copy()

    def call(self, call: Call, function: Callable[[], None], writes: OwnWrites | None) -> None:
        """Without `writes` there is no transaction."""
        try:
            if writes is None:
                self._fresh_context().run(self._in_autocommit, call, function)
            else:
                leftovers.remember_settings(connections[self.alias])
                self._fresh_context().run(self._in_transaction, call, function, writes)
        finally:
            self.calls.end(call)
            if writes and call.loan and call.loan.pool and call.loan.pool.puts_settings_back:
                leftovers.put_settings_back(connections[self.alias])

    def call_on_start(self, call: Call) -> None:
        """In autocommit, on the connection that the handler's transaction will have."""

        def run() -> None:
            call.enter()
            for event in call.events:
                _leaving_nothing_open(call.invoke, call.handler.on_start, event)

        self.calls.begin(call)
        try:
            self._fresh_context().run(run)
        except BaseException as error:
            reraise_interruption(error)
            connection = connections[self.alias]
            lost = connection.connection is None or not connection.is_usable()
            raise self.classify(call.run, error, lost=lost) from error
        finally:
            self.calls.end(call)

    def launch(
        self, call: Call, helpers: Helpers, ended: Callable[[BaseException | None], None]
    ) -> None:
        """Start an async handler on the event loop. `ended` gets what `call` would have raised."""

        async def run() -> None:
            error = None
            try:
                await self._on_the_loop(call, helpers)
            except BaseException as raised:
                error = raised
            with suppress(Abandoned):
                self.calls.end(call)
                ended(error)

        def start() -> None:
            call.task = asyncio.get_running_loop().create_task(run(), context=self._fresh_context())

        call.submitted_at = time.monotonic()
        self.calls.begin(call)
        event_loop.shared.call_soon(start)

    def _in_transaction(self, call: Call, function: Callable[[], None], writes: OwnWrites) -> None:
        connection: Any = connections[self.alias]
        nested, committed = len(connection.atomic_blocks) > bool(writes.begun), list[None]()
        hooks = len(connection.run_on_commit) + 1  # A test's, and ours.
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
                _require_committable(connection, call, writes)
                writes.before_commit()
                # The handler's hooks need Django's own commit.
                commit = writes.commit if len(connection.run_on_commit) == hooks else None
                if commit and block and commit(connection, block):
                    committed.append(None)
                elif nested:
                    dialect_of(connection).check_constraints(connection)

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
                self.calls.begin(call)
                _through_middleware(call, run_and_commit)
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
                # After a failed rollback Django closes the connection, and may have opened another.
                if lost := connection.connection is not session or not connection.is_usable():
                    close(connection)
                raise self.classify(call.run, error, lost=lost) from error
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

        loan = call.loan
        assert loan is not None
        loan.was_cut = False
        call.borrow(loan)
        try:
            try:
                self.calls.begin(call)
                _through_middleware(call, run)
            finally:
                loan.while_waiting = nullcontext
                loan.give_back()
        except BaseException as error:
            self._after_error(call, error, done=done, was_cut=loan.was_cut)

    async def _on_the_loop(self, call: Call, helpers: Helpers) -> None:
        done, sync_code = False, SyncCode(call, helpers)

        async def run() -> None:
            nonlocal done
            call.awaitable = call.handler.function(call.argument)
            await call.awaitable
            done = True

        try:
            try:
                call.deadline = time.monotonic() + call.handler.timeout
                call.has_reached_loop = True
                if call.abandoned:
                    raise Abandoned
                await middleware.acall(middleware.installed().ahandle, call.enter(), run)
            finally:
                left_open = await sync_code.close()
            if left_open:
                done = False
                raise NotCommitted(_LEFT_OPEN)
        except BaseException as error:
            if call.is_cancelled:
                error = call.timeout_error().with_traceback(error.__traceback__)
            self._after_error(call, error, done=done, was_cut=sync_code.was_cut)

    def _after_error(self, call: Call, error: BaseException, *, done: bool, was_cut: bool) -> None:
        """Of a call that had no transaction."""
        reraise_interruption(error)
        if not done:
            lost = was_cut and isinstance(error, DATABASE_ERRORS)
            raise self.classify(call.run, error, lost=lost) from error
        _log_late_error(call, error)

    def classify(self, run: Run, error: BaseException, *, lost: bool) -> BaseException:
        """Tell an outage from a failure of user code, which may have `lost` its connection."""
        if isinstance(error, DATABASE_ERRORS) and is_busy(error):
            raise error
        if not lost:
            return UserCodeFailed(error)
        # An outage uses no attempt, but code that kills its own connection must not loop. If the
        # database is really down, the halves of a batch will find that out.
        if len(self._disconnects) > 1000:
            self._disconnects.clear()
        self._disconnects[run[0].identity] += len(run) == 1
        if len(run) == 1 and self._disconnects[run[0].identity] < DISCONNECTS_BEFORE_FAILURE:
            return OperationalError("the connection to the database was lost while a handler ran")
        return UserCodeFailed(error)
