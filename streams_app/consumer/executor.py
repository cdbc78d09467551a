"""Run a handler so that its writes and the dedup rows commit together, and say what came of it."""

import random
import threading
import time
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from django.db import connections

from streams_app.consumer import dedup
from streams_app.consumer.chained_commits import ChainedCommits
from streams_app.consumer.delivery import Delivery, Run
from streams_app.consumer.failure import Failure
from streams_app.consumer.outcome import Kind, Outcome, already_applied, dead, retrying, waiting
from streams_app.consumer.stored import queues
from streams_app.consumer.stored.overtaking import was_overtaken
from streams_app.consumer.stored.transitions import with_ids
from streams_app.consumer.user_code import Call, Caller, OwnWrites, UserCodeFailed
from streams_app.core.callbacks import reraise_interruption
from streams_app.core.declarations import Handler, matches
from streams_app.db import catalog, identity, leftovers
from streams_app.db.connections import close_connections
from streams_app.db.dialects import dialect_of
from streams_app.db.errors import DATABASE_ERRORS, is_lock_error, must_run_again
from streams_app.db.sqlite import is_busy
from streams_app.db.transactions import OWN_TIMEOUT, guarded_transaction
from streams_app.errors import Conflict, Overtaken, Reject, Retry, Snooze, Superseded
from streams_app.models import StoredEvent

LANDS_WITHIN = 0.25
"""Seconds. An erasure outwaits a quicker handler, and a slower one looks for it when it ends."""
_RECORD_TRIES = 6
_ALSO_CRASHED = (
    "An upgrade, a validator or on_dead ended its process.",
    "on_dead also ended its process.",
)


class Split(NamedTuple):
    """A batch has no outcome as a whole. Run these parts instead."""

    first: Run
    second: Run


class _AlreadyApplied(Exception):
    """At least one of the business IDs has a dedup row. Nothing was run."""


class Executor:
    def __init__(self, caller: Caller, stopping: threading.Event) -> None:
        self.caller = caller
        self.stopping = stopping
        self.server = identity.SameServer(caller.alias)
        self.commits = ChainedCommits()

    def execute(self, run: Run, following: Run | None = None) -> Outcome | Split:
        """The run's commit may also begin the transaction of the `following` one."""
        try:
            return self._execute(run, following)
        finally:
            if self.commits.has_begun(run):  # Its handler was not reached.
                self.commits.roll_back()

    def _execute(self, run: Run, following: Run | None) -> Outcome | Split:
        first = run[0]
        if first.handler is None:
            return _without_handler(first)
        if first.attempt > first.handler.max_attempts:
            return _out_of_attempts(first)
        if first.dedup_row is None and (outcome := self._without_dedup_row(first)):
            return outcome
        if outcome := _if_overtaken(first):
            return outcome
        started = time.perf_counter()
        try:
            self._apply(first.handler, run, following)
        except _AlreadyApplied:
            result = _repeated(run)
            self.server.require()
            return result or self.execute(run)  # The row was pruned meanwhile.
        except UserCodeFailed as failed:
            is_slow = time.perf_counter() - started > LANDS_WITHIN
            return (
                _taken_over(run)
                if is_slow and queues.any_discarded(run)
                else _failed(run, failed.error)
            )
        except Superseded:
            return _taken_over(run)
        except DATABASE_ERRORS as error:
            if not is_lock_error(error) or is_busy(error):
                raise
            return _halves(run) or _rival_is_busy(first)
        return Outcome(Kind.PROCESSED, run, "", time.perf_counter() - started)

    def _without_dedup_row(self, delivery: Delivery) -> Outcome | None:
        try:
            dedup.row_of(delivery)
        except BaseException as error:
            reraise_interruption(error)
            if not isinstance(verdict := self.caller.classify([delivery], error), UserCodeFailed):
                raise verdict from error
            return dead(delivery, Failure.of(error, delivery))
        return None

    def _apply(self, handler: Handler, run: Run, following: Run | None) -> None:
        if any(map(dedup.must_look, run)) and not run[0].applies_anyway and dedup.find(run):
            raise _AlreadyApplied
        call = Call(run)
        function = partial(
            call.invoke, handler.function, list(call.events) if handler.batch else call.events[0]
        )
        if handler.atomic:
            chains = following and not self.caller.puts_settings_back
            writes = OwnWrites(
                before_handler=partial(_insert_dedup_rows, run, handler.timeout),
                are_intact=partial(dedup.find, run),
                before_commit=partial(self._before_commit, call),
                commit=partial(self.commits.commit, following=following or []) if chains else None,
                begun=self.commits.take(run),
            )
            self.caller.call(call, function, writes)
        else:
            connection = connections[self.caller.alias]
            dialect_of(connection).restore_session(connection)
            self.caller.call(call, function, None)
            self._record_success(call)

    def _before_commit(self, call: Call) -> None:
        is_slow, applies_anyway = call.seconds > LANDS_WITHIN, call.run[0].applies_anyway
        if is_slow or applies_anyway:
            leftovers.put_settings_back(connections[self.caller.alias])
        if is_slow and queues.any_discarded(call.run):
            raise Superseded
        if applies_anyway:  # Dedup could not keep it from running again.
            queues.resolve(call.run)

    def _record_success(self, call: Call) -> None:
        """The work is done and cannot be undone, so it is worth some patience not to repeat it."""
        for tries in range(1, _RECORD_TRIES + 1):
            try:
                self.server.require()
                with guarded_transaction(self.caller.alias):
                    dedup.insert(connections[self.caller.alias], call.run, OWN_TIMEOUT)
                    self._before_commit(call)
                return
            except DATABASE_ERRORS:
                if tries == _RECORD_TRIES:
                    raise
                close_connections()
                self.stopping.wait(tries - 1)


def _insert_dedup_rows(run: Run, timeout: float, connection: Any) -> None:
    """The transaction's first write, so that the unique index makes a rival wait."""
    if not dedup.insert(connection, run, timeout):
        if not run[0].applies_anyway:
            raise _AlreadyApplied
        dialect_of(connection).restore_lock_wait(connection)


def _taken_over(run: Run) -> Outcome:
    return Outcome(Kind.DEFERRED, run, "was taken over by another worker or an operator")


def _halves(run: Run) -> Split | None:
    """A failed batch is halved until the bad events stand alone. Only they use an attempt."""
    return Split(run[: len(run) // 2], run[len(run) // 2 :]) if len(run) > 1 else None


def _repeated(run: Run) -> Outcome | Split | None:
    found = dedup.find(run)
    repeats = {delivery for delivery in found if found[delivery].is_repeated_by(delivery)}
    if len(repeats) == len(run):
        return already_applied(run)
    if repeats:
        return Split([d for d in run if d in repeats], [d for d in run if d not in repeats])
    if len(run) > 1 or not found:
        return _halves(run)
    if found[run[0]].version > run[0].version:  # Only that code can compare the two.
        return _for_newer_worker(run[0], found[run[0]].version)
    conflict = Conflict(
        f"This business ID was already applied with different data, by event "
        f"{found[run[0]].event_id}. Replaying this event applies it anyway."
    )
    return dead(run[0], Failure.of(conflict, run[0]), call_on_dead=False, apply_anyway=True)


def _failed(run: Run, error: BaseException) -> Outcome | Split:
    first, handler = run[0], run[0].handler
    assert handler is not None
    if isinstance(error, Snooze):
        return waiting(run, error.after, str(error), StoredEvent.Wait.SNOOZE)
    if not isinstance(error, Retry | Reject) and must_run_again(error):
        return waiting(run, random.uniform(0.01, 0.2), "lost to another transaction")
    if not isinstance(error, Retry) and (halves := _halves(run)):
        return halves
    failure = Failure.of(error, *run)
    if len(run) == 1 and (isinstance(error, Reject) or first.attempt >= handler.max_attempts):
        return dead(first, failure)._replace(handler_failed=True)
    asked = error.after if isinstance(error, Retry) else None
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
