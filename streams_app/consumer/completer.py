"""Record an outcome, let go of its events, and report it."""

from functools import partial
from typing import Any

from django.db import connections

from streams_app.consumer import dedup, key_queue
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.failure import Failure
from streams_app.consumer.outcome import Kind, Outcome, already_applied
from streams_app.consumer.report import report
from streams_app.consumer.source import Source
from streams_app.consumer.user_code import Call, Caller, OwnWrites, UserCodeFailed
from streams_app.core import clock
from streams_app.core.declarations import registry
from streams_app.db.clock import DatabaseNow
from streams_app.db.dialects import dialect_of
from streams_app.db.transactions import guard, guarded_transaction, restored_session
from streams_app.errors import Superseded
from streams_app.models import FailedEvent
from streams_app.outbox import write

ANNOUNCEMENT = "dead_letter"


class Completer:
    def __init__(self, caller: Caller, worker: str) -> None:
        self.caller = caller
        self.alias = caller.alias
        self.worker = worker

    def complete(self, outcome: Outcome, source: Source) -> Outcome:
        """Return what really became of the events. Someone else may have been quicker."""
        try:
            # The executor has committed all that a processed event needs.
            final = outcome if outcome.kind is Kind.PROCESSED else self._record(outcome)
        except Superseded:
            source.done(final := Outcome(Kind.DEFERRED, outcome.deliveries))
            return final
        source.done(final)
        report(final if outcome.kind is Kind.PROCESSED else _news(final))
        return final

    def _record(self, outcome: Outcome) -> Outcome:
        first = outcome.deliveries[0]
        if outcome.kind is Kind.DEAD:
            return self._dead_letter(outcome)
        if outcome.kind is Kind.RETRYING:
            assert outcome.wait is not None
            with guarded_transaction(self.alias):
                key_queue.store(first, due_at=DatabaseNow(outcome.wait), **self._columns(outcome))
        elif outcome.kind is Kind.DEFERRED:
            key_queue.defer(outcome.deliveries, outcome.wait, **outcome.columns)
        else:
            key_queue.resolve(outcome.deliveries)
        return outcome

    def _columns(self, outcome: Outcome) -> dict[str, Any]:
        assert outcome.failure is not None
        failed = key_queue.failure_columns(outcome.deliveries[0], outcome.failure, self.worker)
        # It has ended without ending its process, so it is no longer a suspect.
        return {**failed, "crashes": 0, **outcome.columns}

    def _dead_letter(self, outcome: Outcome) -> Outcome:
        """Store it, announce it and run `on_dead`, in one transaction."""
        (delivery,), failure = outcome.deliveries, outcome.failure
        assert failure is not None
        # A rival may have applied the event while this worker was failing, or frozen.
        if not delivery.applies_anyway and dedup.duplicates([delivery]):
            return self._record(already_applied([delivery]))
        columns = self._columns(outcome)
        columns |= {"state": FailedEvent.State.DEAD, "due_at": None}
        columns["first_dead_at"] = (delivery.row and delivery.row.first_dead_at) or clock.now()
        if not outcome.holds_key:
            columns["line"] = None
        try:
            stored = outcome.call_on_dead and self._store_with_on_dead(delivery, failure, columns)
        except UserCodeFailed as failed:
            own, stored = Failure.of(failed.error, delivery), False
            columns["error"] += f"\non_dead also failed: {own.message}"
            columns["traceback"] += f"\non_dead also failed:\n{own.traceback}"
        if not stored:
            with guarded_transaction(self.alias):
                _store_and_announce(delivery, failure, columns)
        key_queue.promote(self.alias, [delivery.queue])
        return outcome

    def _store_with_on_dead(
        self, delivery: Delivery, failure: Failure, columns: dict[str, Any]
    ) -> bool:
        """False if there is no `on_dead`. If it fails, even at the commit, nothing is kept."""
        if delivery.handler is None or delivery.handler.on_dead is None:
            return False
        call = Call([delivery], is_on_dead=True)

        def first(connection: Any) -> None:
            guard(connection, call.handler.timeout)
            _store_and_announce(delivery, failure, columns)
            dialect_of(connection).restore_lock_wait(connection)

        dead = key_queue.rows_on(self.alias).filter(state=FailedEvent.State.DEAD)
        row = dead.filter(identity=delivery.row.identity if delivery.row else delivery.identity)
        on_dead = partial(call.invoke, delivery.handler.on_dead, delivery.event(), failure.error)
        with restored_session(connections[self.alias]):
            self.caller.call(call, on_dead, OwnWrites(first, row.exists))
        return True


def _news(outcome: Outcome) -> Outcome:
    """A copy is its holder's to report, and a stored event that goes on waiting is no news."""
    waits_on = outcome.kind is Kind.DEFERRED
    news = [d for d in outcome.deliveries if not d.holder and not (waits_on and d.row)]
    return outcome._replace(deliveries=news)


def _store_and_announce(delivery: Delivery, failure: Failure, columns: dict[str, Any]) -> None:
    key_queue.store(delivery, **columns)
    group, named = delivery.group, key_queue.describing_columns(delivery)
    data = {"stream": group.stream.name, "group": group.name, "entry_id": delivery.entry.id}
    data |= {name: named[name] for name in ("event_id", "type", "key", "business_id")}
    key = delivery.message.key if delivery.message else None
    message = write.new_message(ANNOUNCEMENT, data | {"reason": failure.summary}, key=key)
    write.insert(group.options.using, registry.options_of(f"{group.stream.name}:dlq"), [message])
