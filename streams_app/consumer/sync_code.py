"""Run the sync code of async handlers that have no thread: their ORM calls, for the most part.

A call takes a thread at its first `sync_to_async`. It keeps that until it ends or releases its
connection, so that no other call sees what it has left in thread-local variables.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext

from streams_app.consumer.call import Call
from streams_app.core.threads import Threads
from streams_app.db.leftovers import OpenTransactions
from streams_app.db.loans import Loan
from streams_app.db.pool import ConnectionPool
from streams_app.errors import Abandoned

_GROW_EVERY = 0.02
_Jobs = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class Helpers:
    """A process's threads for that. Use it only from the event loop."""

    def __init__(self, pool: ConnectionPool) -> None:
        self.pool = pool
        self.threads = Threads("Sync code of async handlers", pool.size + 2)
        self.spare_loans: list[Loan] = []
        self._is_growing = False

    def run(self, job: Callable[[], None]) -> None:
        self.threads.run(job)
        self._grow_soon()

    def _grow_soon(self) -> None:
        if not self._is_growing and self.threads.has_backlog():
            self._is_growing = True
            asyncio.get_running_loop().call_later(_GROW_EVERY, self._grow, self.threads.jobs_begun)

    def _grow(self, begun_before: int) -> None:
        """Not while they get through their jobs, or would only wait for a connection."""
        is_slow = self.threads.jobs_begun - begun_before < self.threads.count / 2
        if is_slow and not self.pool.is_awaited():
            self.threads.grow()
        self._is_growing = False
        self._grow_soon()


class SyncCode(Executor):
    """One call's. Make it inside that call's task."""

    def __init__(self, call: Call, helpers: Helpers) -> None:
        self.call = call
        self.helpers = helpers
        self.was_cut = False
        self._jobs: _Jobs | None = None
        self._last: Future[Any] | None = None
        self._transactions: OpenTransactions | None = None
        self._name: Any = ThreadSensitiveContext()  # type: ignore[no-untyped-call]
        SyncToAsync.thread_sensitive_context.set(self._name)
        SyncToAsync.context_to_thread_executor[self._name] = self  # type: ignore[assignment]
        call.let_thread_go = self._let_thread_go

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if self.call.abandoned:
            raise Abandoned
        if self._jobs is None:
            spare = self.helpers.spare_loans
            loan = self.call.loan or (spare.pop() if spare else Loan(self.helpers.pool))
            self.call.borrow(loan)
            (waiting := ExitStack()).enter_context(self.call.kept_waiting())
            self._jobs = SimpleQueue()
            self.helpers.run(partial(self._serve, self._jobs, loan, waiting))
        self._last = Future()
        self._jobs.put((self._last, partial(function, *args, **kwargs)))
        return self._last

    def _serve(self, jobs: _Jobs, loan: Loan, waiting: ExitStack) -> None:
        self.call.thread = threading.current_thread()
        waiting.close()
        with loan.on_demand():
            self._transactions = OpenTransactions()
            for future, function in iter(jobs.get, None):
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function())
                    except BaseException as error:
                        future.set_exception(error)
        if self.call.abandoned:  # The watchdog may be about to interrupt this thread.
            raise Abandoned

    def _let_thread_go(self) -> None:
        """Unless another task of the call is using it."""
        is_in_use = (self._last and not self._last.done()) or (
            self.call.loan and self.call.loan.has_slot
        )
        if self._jobs is not None and not is_in_use:
            self.call.thread = None
            self._jobs.put(None)
            self._jobs = None

    def _clear_up(self) -> bool:
        assert self._transactions is not None and self.call.loan is not None
        try:
            return self._transactions.roll_back_new()
        finally:
            self.call.loan.give_back()

    async def close(self) -> bool:
        """Return whether the call had left a transaction open."""
        del SyncToAsync.context_to_thread_executor[self._name]
        left_open = False
        try:
            self._let_thread_go()
            if self._jobs is not None:
                clearing = asyncio.wrap_future(self.submit(self._clear_up))
                while not clearing.done():
                    with suppress(asyncio.CancelledError):
                        await asyncio.shield(clearing)
                left_open = clearing.result()
        finally:
            if self._jobs is not None:
                self._jobs.put(None)
        if (loan := self.call.loan) and not self.call.abandoned:
            self.call.thread = self.call.loan = self.call.let_thread_go = None
            self.was_cut, loan.was_cut, loan.while_waiting = loan.was_cut, False, nullcontext
            self.helpers.spare_loans.append(loan)
        return left_open
