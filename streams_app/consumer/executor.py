"""Run a handler so that its writes and the dedup rows commit together, and say what came of it."""

import random
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from django.db import connections

from streams_app.consumer import dedup
from streams_app.consumer.call import Call, UserCodeFailed
from streams_app.consumer.chained_commits import ChainedCommits
from streams_app.consumer.delivery import Delivery, Run
from streams_app.consumer.failure import Failure, lost_to_another_transaction, wait_asked_by
from streams_app.consumer.outcome import (
    Kind,
    Outcome,
    already_applied,
    dead,
    retrying,
    taken_over,
    waiting,
)
from streams_app.consumer.stored import queues
from streams_app.consumer.stored.overtaking import was_overtaken
from streams_app.consumer.stored.transitions import with_ids
from streams_app.consumer.sync_code import Helpers
from streams_app.consumer.user_code import Caller, OwnWrites
from streams_app.core.callbacks import reraise_interruption
from streams_app.core.declarations import matches
from streams_app.core.text import error_text
from streams_app.db import catalog, identity, leftovers
from streams_app.db.dialects import dialect_of
from streams_app.db.errors import DATABASE_ERRORS, is_lock_error
from streams_app.db.loans import Loan
from streams_app.db.sqlite import is_busy
from streams_app.errors import Conflict, Overtaken, Reject, Retry, Snooze, Superseded
from streams_app.models import StoredEvent

LANDS_WITHIN = 0.25
"""Seconds. An erasure outwaits a quicker handler, and a slower one looks for it when it ends."""
_WORTH_AN_END = 1.0
"""Seconds. Times are shown to the second."""
_ALSO_CRASHED = (
    "An upgrade, a validator or on_dead ended its process.",
    "on_dead also ended its process.",
)


class Split(NamedTuple):
    """A batch has no outcome as a whole. Run these parts instead."""

    first: Run
    second: Run


Result = Outcome | Split


class _AlreadyApplied(Exception):
    """At least one of the business IDs has a dedup row. Nothing was run."""


def needs_check(run: Run) -> bool:
    """Whether `check` may ask the database, or keep the handler from running."""
    first, handler = run[0], run[0].handler
    if handler is None or first.attempt > handler.max_attempts or first.dedup_row is None:
        return True
    return bool(first.row and first.row.unless_overtaken) or any(map(dedup.must_look, run))


class Executor:
    """One thread's. With `atomic=False` it writes no dedup rows; the completer does, in bulk."""

    def __init__(self, caller: Caller, loan: Loan) -> None:
        self.caller = caller
        self.loan = loan
        self.commits = ChainedCommits()

    def check(self, run: Run) -> Result | None:
        """Return what becomes of the run, unless its handler is to be called."""
        first = run[0]
        if first.handler is None:
            return _without_handler(first)
        if first.attempt > first.handler.max_attempts:
            return _out_of_attempts(first)
        if first.dedup_row is None and (outcome := self._without_dedup_row(first)):
            return outcome
        must_look = any(map(dedup.must_look, run)) and not first.applies_anyway
        return _if_overtaken(first) or (_repeated(run) if must_look else None)

    def _without_dedup_row(self, delivery: Delivery) -> Outcome | None:
        try:
            dedup.row_of(delivery)
        except BaseException as error:
            reraise_interruption(error)
            connection = connections[self.caller.alias]
            lost = isinstance(error, DATABASE_ERRORS) and not connection.is_usable()
            verdict = self.caller.classify([delivery], error, lost=lost)
            if not isinstance(verdict, UserCodeFailed):
                raise verdict from error
            return dead(delivery, Failure.of(error, delivery))
        return None

    def apply(
        self, run: Run, server: str, following: Callable[[], Run | None] | None = None
    ) -> Result:
        """In a transaction. Its commit may also begin that of the run which `following` gives."""
        started = time.perf_counter()
        try:
            if run[0].handler and run[0].handler.on_start:
                self.caller.call_on_start(Call(run, self.loan))
            self._apply(Call(run, self.loan, server), following)
        except _AlreadyApplied:  # Unless the row was pruned meanwhile, or a rival rolled back.
            return _repeated(run) or _halves(run) or self.apply(run, server)
        except UserCodeFailed as failed:
            return _timed(_failed(run, failed.error), started)
        except Superseded:
            return taken_over(run)
        except DATABASE_ERRORS as error:
            if not is_lock_error(error) or is_busy(error):
                raise
            return _halves(run) or _rival_is_busy(run[0])
        finally:
            if self.commits.has_begun(run):  # Its handler was not reached.
                self.commits.roll_back()
        return _processed(run, started)

    def _apply(self, call: Call, following: Callable[[], Run | None] | None) -> None:
        writes = OwnWrites(
            before_handler=partial(_insert_dedup_rows, call),
            are_intact=partial(dedup.is_written, call.run),
            before_commit=partial(self._before_commit, call),
            commit=partial(self.commits.commit, following=following) if following else None,
            begun=self.commits.take(call.run),
        )
        self.caller.call(call, partial(call.invoke, call.handler.function, call.argument), writes)

    def _before_commit(self, call: Call) -> None:
        # The parts of a split batch start later than its plan allowed for.
        is_late = call.seconds > LANDS_WITHIN or bool(call.run[0].batch_limit)
        if is_late or call.run[0].applies_anyway:
            leftovers.put_settings_back(connections[self.caller.alias])
        if is_late and queues.discarded(call.run):
            raise Superseded
        if call.run[0].applies_anyway:  # Dedup could not keep it from running again.
            queues.resolve(call.run)
        elif call.seconds > _WORTH_AN_END:
            dedup.note_end(call.run)

    def call(self, run: Run, server: str) -> Result:
        """With no transaction."""
        started = time.perf_counter()
        try:
            call = Call(run, self.loan, server)
            self.caller.call(call, partial(call.invoke, call.handler.function, call.argument), None)
        except UserCodeFailed as failed:
            return _timed(_failed(run, failed.error), started)
        return _processed(run, started)

    def launch(
        self,
        run: Run,
        server: str,
        helpers: Helpers,
        ended: Callable[[Result | BaseException], object],
    ) -> None:
        """With no transaction and no thread. `ended` is called, unless it is abandoned."""
        started = time.perf_counter()

        def tell(error: BaseException | None) -> None:
            if isinstance(error, UserCodeFailed):
                ended(_timed(_failed(run, error.error), started))
            else:
                ended(error or _processed(run, started))

        try:
            self.caller.launch(Call(run, None, server), helpers, tell)
        except UserCodeFailed as failed:
            tell(failed)


def _processed(run: Run, started: float) -> Outcome:
    return Outcome(Kind.PROCESSED, run, "", time.perf_counter() - started)


def _timed(result: Result, started: float) -> Result:
    seconds = time.perf_counter() - started
    return result._replace(failed_after=seconds) if isinstance(result, Outcome) else result


def _insert_dedup_rows(call: Call, connection: Any) -> None:
    """The transaction's first write, so that the unique index makes a rival wait."""
    identity.require_server(connection.alias, call.server)  # Django reconnects unasked.
    if not dedup.insert(connection, call.run, call.handler.timeout):
        if not call.run[0].applies_anyway:
            raise _AlreadyApplied
        dialect_of(connection).restore_lock_wait(connection)


def _halves(run: Run) -> Split | None:
    """A failed batch is halved until the bad events stand alone. Only they use an attempt."""
    return Split(run[: len(run) // 2], run[len(run) // 2 :]) if len(run) > 1 else None


def _repeated(run: Run) -> Result | None:
    """None if no event of the run has a dedup row."""
    if not (found := dedup.find(run)):
        return None
    repeats = {delivery for delivery in found if found[delivery].is_repeated_by(delivery)}
    if len(repeats) == len(run):
        return already_applied(run)
    if repeats:
        return Split([d for d in run if d in repeats], [d for d in run if d not in repeats])
    if len(run) > 1:
        return _halves(run)
    if found[run[0]].version > run[0].version:  # Only that code can compare the two.
        return _for_newer_worker(run[0], found[run[0]].version)
    how = f"by event {first}" if (first := found[run[0]].event_id) else "long ago"
    conflict = Conflict(
        f"This business ID was already applied with different data, {how}. "
        "Replaying this event applies it anyway."
    )
    return dead(run[0], Failure.of(conflict, run[0]), call_on_dead=False, apply_anyway=True)


def _failed(run: Run, error: BaseException) -> Result:
    first, handler = run[0], run[0].handler
    assert handler is not None
    asked = wait_asked_by(error)
    if isinstance(error, Snooze):
        text = error_text(error).split(": ", 1)[-1]
        return waiting(run, Snooze.after if asked is None else asked, text, StoredEvent.Wait.SNOOZE)
    if not isinstance(error, Retry | Reject) and lost_to_another_transaction(error):
        return waiting(run, random.uniform(0.01, 0.2), "lost to another transaction")
    if not isinstance(error, Retry) and (halves := _halves(run)):
        return halves
    failure = Failure.of(error, *run)
    if len(run) == 1 and (isinstance(error, Reject) or first.attempt >= handler.max_attempts):
        return dead(first, failure)._replace(handler_failed=True)
    return retrying(run, failure, handler.wait_after(first.attempt) if asked is None else asked)


def _if_overtaken(delivery: Delivery) -> Outcome | None:
    row, alias = delivery.row, delivery.group.options.using
    if row is None or not row.unless_overtaken:
        return None
    if not with_ids(alias, [row.id]).filter(was_overtaken(alias)).exists():
        return None
    error = Overtaken("A later event of this key was applied before the replay could run.")
    kept: dict[str, Any] = {"attempts": delivery.attempt - 1}
    if row.cause:
        kept |= {"cause": row.cause, "traceback": row.traceback}
    return dead(delivery, Failure.of(error, delivery), call_on_dead=False, **kept)


def _put_off(delivery: Delivery, reason: str, waits_for: str | None = None) -> Outcome:
    note = (delivery.row and delivery.row.error) or f"Waiting, because {reason}."
    wait = random.uniform(1, queues.LONGEST_PUT_OFF)
    return waiting([delivery], wait, f"because {reason}", waits_for, error=note)


def _for_newer_worker(delivery: Delivery, version: int) -> Outcome:
    reason = f"it needs a worker whose code declares version {version} of its type"
    return _put_off(delivery, reason, StoredEvent.Wait.NEWER_WORKER)


def _rival_is_busy(delivery: Delivery) -> Outcome:
    return _put_off(delivery, "another worker is applying the same business ID")


def _out_of_attempts(delivery: Delivery) -> Outcome:
    """The last attempt ended with its process, so another one has to write the dead letter."""
    row = delivery.row
    assert row is not None
    failure = Failure.from_row(row)
    if delivery.on_dead_crashed:
        failure = replace(failure, message=f"{row.error}\n{_ALSO_CRASHED[not delivery.is_unread]}")
    delivery.attempt -= 1
    return dead(delivery, failure, call_on_dead=not delivery.on_dead_crashed, history=row.history)


def _without_handler(delivery: Delivery) -> Outcome:
    if delivery.error is not None:
        return dead(delivery, Failure.of(delivery.error, delivery), call_on_dead=False)
    assert delivery.message is not None and delivery.row is not None
    if delivery.is_too_new:
        return _for_newer_worker(delivery, delivery.version)
    if matches(delivery.message.type, catalog.wanted_types(delivery.group)):
        reason = "this worker's code has no handler for its type. If none will, run migrate"
        return _put_off(delivery, reason)
    if delivery.attempt > 1 or delivery.row.first_dead_at:
        error = Reject("The group no longer has a handler for this type.")
        return dead(delivery, Failure.of(error, delivery), attempts=delivery.attempt - 1)
    return Outcome(Kind.SKIPPED, [delivery], "is no longer for this group")
