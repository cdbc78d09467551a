"""Take events that are free to run to a committed outcome."""

import random
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from streams_app.consuming import chores, lines, outcomes, receipts
from streams_app.consuming.activity import Activity
from streams_app.consuming.burial import bury, on_dead_columns
from streams_app.consuming.delivery import Delivery
from streams_app.consuming.execution import (
    AlreadyApplied,
    ConnectionLost,
    Executor,
    HandlerFailed,
    RivalBusy,
    blame,
)
from streams_app.consuming.failure import Failure
from streams_app.declarations import Group
from streams_app.errors import Conflict, Reject, Retry
from streams_app.storage.databases import close_connections
from streams_app.storage.sql import DatabaseNow, guarded_transaction

DISCONNECTS_BEFORE_BLAME = 3


class Applier:
    def __init__(self, group: Group, activity: Activity, worker: str) -> None:
        self.group = group
        self.activity = activity
        self.worker = worker
        self.executor = Executor(group, activity, worker)
        self._disconnects: Counter[str] = Counter()

    def apply_batch(self, batch: Sequence[Delivery]) -> bool:
        """Apply all or none, and say which."""
        try:
            self._execute(batch)
        except (AlreadyApplied, RivalBusy, HandlerFailed):
            return False
        except ConnectionLost:
            # If the database is really down, the halves will find that out.
            close_connections()
            return False
        return True

    def apply(self, delivery: Delivery) -> bool:
        """Settle one event. Return whether it is left holding its place in line."""
        try:
            return self._apply(delivery)
        except lines.Superseded:
            return True

    def _apply(self, delivery: Delivery) -> bool:
        if delivery.error is not None:
            return self.bury(delivery, Failure.of(delivery.error, delivery), call_on_dead=False)
        try:
            _ = delivery.receipt
        except Exception as error:
            if isinstance(lost := blame(self.group.options.using, error, None), ConnectionLost):
                return self._fail(delivery, self._blame_disconnect(delivery, lost))
            return self.bury(delivery, Failure.of(error, delivery))
        try:
            self._execute([delivery])
        except AlreadyApplied:
            return self._settle_repeat(delivery)
        except RivalBusy:
            detail = "another worker is applying the same business ID"
            self._wait(delivery, random.uniform(1, 3), attempts=delivery.attempt - 1, error=detail)
            outcomes.report(outcomes.QUEUED, [delivery], f"because {detail}")
            return True
        except HandlerFailed as failed:
            return self._fail(delivery, Failure.of(failed.error, delivery))
        except ConnectionLost as cut:
            return self._fail(delivery, self._blame_disconnect(delivery, cut))
        return False

    def _execute(self, deliveries: Sequence[Delivery]) -> None:
        handler = deliveries[0].handler
        assert handler is not None
        started = time.perf_counter()
        self.executor.execute(handler, deliveries)
        outcomes.report(outcomes.PROCESSED, deliveries, duration=time.perf_counter() - started)

    def _blame_disconnect(self, delivery: Delivery, lost: ConnectionLost) -> Failure:
        """An outage uses no attempt, but code that kills its own connection must not loop."""
        if len(self._disconnects) > 1000:
            self._disconnects.clear()
        self._disconnects[delivery.identity] += 1
        if self._disconnects[delivery.identity] < DISCONNECTS_BEFORE_BLAME:
            raise lost
        close_connections()
        return Failure.of(lost.error, delivery)

    def _settle_repeat(self, delivery: Delivery) -> bool:
        applied = receipts.find(self.group, [delivery]).get(delivery)
        if applied is None:  # Pruned since the insert met it.
            return self._apply(delivery)
        if receipts.is_duplicate(delivery, applied):
            self.settle_duplicate(delivery)
            return False
        conflict = Conflict(
            f"This business ID was already applied with different data, by event "
            f"{applied.event_id}. Replaying this event applies it anyway."
        )
        failure = Failure.of(conflict, delivery)
        return self.bury(delivery, failure, call_on_dead=False, apply_anyway=True)

    def settle_duplicate(self, delivery: Delivery) -> None:
        if delivery.row is not None:
            lines.finish(delivery.row)
        outcomes.report(outcomes.DUPLICATE, [delivery], "was already applied")

    def _fail(self, delivery: Delivery, failure: Failure) -> bool:
        handler, error = delivery.handler, failure.error
        assert handler is not None
        if isinstance(error, Reject) or delivery.attempt >= handler.max_attempts:
            return self.bury(delivery, failure)
        asked = error.after if isinstance(error, Retry) else None
        self.retry_later(
            delivery, failure, handler.wait_after(delivery.attempt) if asked is None else asked
        )
        return True

    def retry_later(self, delivery: Delivery, failure: Failure, wait: float) -> None:
        assert delivery.handler is not None
        self._wait(delivery, wait, **lines.failure_columns(delivery, failure, self.worker))
        detail = (
            f"in {wait:.1f} s, after attempt {delivery.attempt}/{delivery.handler.max_attempts}"
        )
        outcomes.report(outcomes.RETRYING, [delivery], detail, failure=failure)

    def _wait(self, delivery: Delivery, wait: float, **columns: Any) -> None:
        with guarded_transaction(self.group.options.using):
            lines.store(delivery, due_at=DatabaseNow(wait), **columns)

    def bury(
        self, delivery: Delivery, failure: Failure, *, call_on_dead: bool = True, **extra: Any
    ) -> bool:
        chores.catch_up()  # `on_dead` may take long, or end the process.
        # A rival may have applied the event while this worker was failing, or frozen.
        forced = delivery.row is not None and delivery.row.apply_anyway
        if not forced and receipts.duplicates(self.group, [delivery]):
            self.settle_duplicate(delivery)
            return False
        columns = lines.failure_columns(delivery, failure, self.worker) | extra
        try:
            bury(delivery, failure, columns, self.activity, call_on_dead=call_on_dead)
        except ConnectionLost as lost:
            columns |= on_dead_columns(failure, self._blame_disconnect(delivery, lost))
            bury(delivery, failure, columns, self.activity, call_on_dead=False)
        detail = f"after attempt {delivery.attempt}"
        outcomes.report(outcomes.DEAD, [delivery], detail, failure=failure)
        return self.group.options.strict
