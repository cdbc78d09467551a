"""Record an outcome, let go of its events, and report it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.db import OperationalError, connections

from streams_app.consumer import dedup
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.failure import Failure
from streams_app.consumer.outcome import Kind, Outcome, already_applied
from streams_app.consumer.report import report
from streams_app.consumer.source import Source
from streams_app.consumer.stored import columns, queues
from streams_app.consumer.stored.transitions import rows_on
from streams_app.consumer.user_code import Call, Caller, OwnWrites, UserCodeFailed
from streams_app.core import context
from streams_app.core.declarations import registry
from streams_app.core.headers import TENANT
from streams_app.core.masking import mask
from streams_app.db.dialects import dialect_of
from streams_app.db.errors import must_run_again
from streams_app.db.transactions import guard, guarded_transaction, restored_session
from streams_app.errors import Superseded
from streams_app.models import StoredEvent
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
            final = self._record(outcome)
        except Superseded:
            if len(outcome.deliveries) > 1 and outcome.wait is not None:  # Nothing was stored.
                queues.defer(outcome.deliveries)
            source.done(final := Outcome(Kind.DEFERRED, outcome.deliveries))
            return final
        source.done(final)
        report(final if outcome.kind is Kind.PROCESSED else _news(final))
        return final

    def _record(self, outcome: Outcome) -> Outcome:
        run = outcome.deliveries
        if outcome.kind is Kind.PROCESSED:
            if run[0].row and not run[0].applies_anyway:
                with suppress(Superseded):  # It is applied, whoever has its row now.
                    queues.resolve(run)
            return outcome
        if outcome.kind is Kind.DEAD:
            return self._dead_letter(outcome)
        if outcome.wait is not None:
            queues.put_off({d: self._columns(d, outcome) for d in run}, outcome.wait)
        elif outcome.kind is Kind.DEFERRED:
            queues.defer(run)
            if outcome.then:
                outcome.then([d for d in queues.firsts(run) if d.handler is run[0].handler])
        else:
            queues.resolve(run)
        return outcome

    def _columns(self, delivery: Delivery, outcome: Outcome) -> dict[str, Any]:
        row = delivery.row
        values: dict[str, Any] = {"attempts": delivery.attempt - 1}
        if outcome.failure is not None:
            values = columns.of_failure(delivery, outcome.failure, self.worker)
        elif outcome.is_snooze:
            values["snoozes"] = ((row and row.snoozes) or 0) + 1
            values["history"] = columns.history_with(row, None, outcome.detail, self.worker)
        elif row is not None:
            return {**values, "updated_at": row.updated_at, **outcome.columns}
        # It has run without ending its process, so it is no longer a suspect.
        return {**values, "crashes": 0, **outcome.columns}

    def _dead_letter(self, outcome: Outcome) -> Outcome:
        """Store it, announce it and run `on_dead`, in one transaction."""
        (delivery,), failure = outcome.deliveries, outcome.failure
        assert failure is not None
        # A rival may have applied the event while this worker was failing, or frozen.
        if not delivery.applies_anyway and dedup.duplicates([delivery]):
            return self._record(already_applied([delivery]))
        values = self._columns(delivery, outcome)

        def store() -> None:
            queues.dead_letter(delivery, values, holds_key=outcome.holds_key)
            _announce(delivery, failure)

        try:
            stored = outcome.call_on_dead and self._store_with_on_dead(delivery, failure, store)
        except UserCodeFailed as failed:
            if must_run_again(failed.error):  # As after an outage, the event runs again.
                raise OperationalError("on_dead lost to another transaction") from failed.error
            own, stored = Failure.of(failed.error, delivery), False
            values["error"] += f"\non_dead also failed: {own.message}"
            values["traceback"] += f"\non_dead also failed:\n{own.traceback}"
        if not stored:
            with guarded_transaction(self.alias):
                store()
        queues.promote(self.alias, [delivery.queue])
        return outcome

    def _store_with_on_dead(
        self, delivery: Delivery, failure: Failure, store: Callable[[], None]
    ) -> bool:
        """False if there is no `on_dead`. If it fails, even at the commit, nothing is kept."""
        if delivery.handler is None or delivery.handler.on_dead is None:
            return False
        call = Call([delivery], is_on_dead=True)

        def before_handler(connection: Any) -> None:
            guard(connection, call.handler.timeout)
            store()
            dialect_of(connection).restore_lock_wait(connection)

        dead = rows_on(self.alias).filter(state=StoredEvent.State.DEAD)
        row = dead.filter(identity=queues.identity_of(delivery))
        on_dead = partial(call.invoke, delivery.handler.on_dead, call.events[0], failure.error)
        with restored_session(connections[self.alias]):
            self.caller.call(call, on_dead, OwnWrites(before_handler, row.exists))
        return True


def _news(outcome: Outcome) -> Outcome:
    """A copy is its holder's to report, and a stored event that goes on waiting is no news."""
    waits_on = outcome.kind is Kind.DEFERRED and not outcome.is_snooze
    news = [d for d in outcome.deliveries if not d.holder and not (waits_on and d.row)]
    return outcome._replace(deliveries=news)


def _announce(delivery: Delivery, failure: Failure) -> None:
    group, named = delivery.group, columns.describing(delivery)
    data = {"stream": group.stream.name, "group": group.name, "entry_id": delivery.entry.id}
    data |= {name: named[name] for name in ("event_id", "type", "key", "business_id")}
    key = named["key"] if named["key"].strip() else None
    message = write.new_message(ANNOUNCEMENT, data | {"reason": mask(failure.summary)}, key=key)
    if delivery.message:  # No middleware here: it may be what has failed.
        cause = context.caused_by(delivery.message)
        hidden = mask(dict(cause.headers)) | ({TENANT: delivery.tenant} if delivery.tenant else {})
        message = message._replace(context=cause._replace(headers=hidden))
    write.store(group.options.using, registry.options_of(f"{group.stream.name}:dlq"), [message])
