"""Run the events that wait in the database, each when it is due and first for its key."""

import math
import random
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from django.db.models import Q

from streams_app.clock import SECOND
from streams_app.conf import get_settings
from streams_app.consuming import lines, outcomes
from streams_app.consuming.applier import Applier
from streams_app.consuming.delivery import Delivery
from streams_app.consuming.failure import Failure
from streams_app.declarations import matches
from streams_app.errors import HandlerTimeout, Reject, WorkerCrashed
from streams_app.models import FailedEvent
from streams_app.outages import LONGEST_WAIT
from streams_app.storage import directory, sql
from streams_app.storage.databases import DATABASE_ERRORS, is_lock_error
from streams_app.storage.sql import DatabaseNow, guarded_transaction

State, Run = FailedEvent.State, FailedEvent.Run
CRASHES_BEFORE_ISOLATION = 2
_CANDIDATES = 20


class WaitingRunner:
    def __init__(self, applier: Applier) -> None:
        self.applier = applier
        self.activity = applier.activity
        self.group = applier.group
        self.alias = self.group.options.using
        self._rows = lines.rows_on(self.alias).filter(
            stream=self.group.stream.name, group=self.group.name, state=State.WAITING
        )
        self._interrupted: FailedEvent | None = None
        self._trust_expiry_at = 0.0

    def run_due(self, budget: float) -> tuple[int, float]:
        """Run due rows for about `budget` seconds. Return how many, and the wait for the next."""
        deadline, count = time.monotonic() + budget, 0
        while True:
            group = self.group
            candidates = sql.select_next_due(self.alias, group.stream.name, group.name, _CANDIDATES)
            due = [row_id for row_id, wait in candidates if wait <= 0]
            if not due:
                return count, candidates[0][1] / SECOND if candidates else math.inf
            before = count
            for row_id in due:
                if self.activity.stopping.is_set() or (count and time.monotonic() > deadline):
                    return count, 0
                count += self._run(row_id)
            if count == before:
                return count, 0.05

    def expire_own_claims(self) -> None:
        """No live process shares this worker's name, so these belong to its dead predecessor."""
        self._rows.filter(owner=self.applier.worker).update(due_at=DatabaseNow())

    def recover(self) -> None:
        """Give back the attempt that an outage interrupted, before anyone takes it for a crash."""
        self._trust_expiry_at = time.monotonic() + LONGEST_WAIT + 1
        if row := self._interrupted:
            refund = 0 if row.run == Run.BURYING else 1
            with suppress(lines.Superseded):
                attempts = row.attempts - refund
                lines.update(row, attempts=attempts, due_at=DatabaseNow(), **lines.UNCLAIMED)
            self._interrupted = None

    def _run(self, row_id: int) -> bool:
        row = self._rows.filter(id=row_id, due_at__lte=DatabaseNow()).first()
        if row is None or (row.run and time.monotonic() < self._trust_expiry_at):
            return False
        try:
            if lines.is_first_in_line(row):
                self._run_first(row)
            else:
                self._change(row, due_at=None)
        except lines.Superseded:
            return False
        lines.promote(self.alias, [row.line])
        return True

    def _change(self, row: FailedEvent, **values: Any) -> None:
        """A committed, conditional update, which a rival or a renewed claim defeats."""
        try:
            with guarded_transaction(self.alias):
                lines.update(row, Q(due_at__lte=DatabaseNow()), **values)
        except DATABASE_ERRORS as error:
            if is_lock_error(error):
                raise lines.Superseded from error
            raise
        row.version += 1
        for name, value in values.items():
            setattr(row, name, value)

    def _run_first(self, row: FailedEvent) -> None:
        delivery = Delivery.from_row(self.group, row)
        if delivery.error is None and delivery.handler is None:
            self._without_handler(delivery, row)
            return
        crashed_burying = row.run == Run.BURYING
        columns = self._account_for_crash(delivery, row)
        attempts = columns.get("attempts", row.attempts)
        exhausted = delivery.handler is not None and attempts >= delivery.handler.max_attempts
        alone = columns.get("crashes", row.crashes) >= CRASHES_BEFORE_ISOLATION
        delivery.attempt = attempts if exhausted else attempts + 1
        columns |= {
            "attempts": delivery.attempt,
            "run": Run.BURYING if exhausted else Run.ALONE if alone else Run.SHARED,
            "owner": self.applier.worker,
            "due_at": DatabaseNow(get_settings().claim_after),
        }
        with self.activity.turn(alone=alone):
            if self.activity.stopping.is_set():
                return
            self._change(row, **columns)
            self._interrupted = self.activity.claims[threading.get_ident()] = row
            try:
                if exhausted:
                    self._bury_exhausted(delivery, row, call_on_dead=not crashed_burying)
                else:
                    self.applier.apply(delivery)
            finally:
                self.activity.claims.pop(threading.get_ident(), None)
            self._interrupted = None

    def _account_for_crash(self, delivery: Delivery, row: FailedEvent) -> dict[str, Any]:
        """A claim that expired means that its process died. Only a lone event takes the blame."""
        if not row.run:
            return {}
        crashes = row.crashes + 1
        if row.run != Run.ALONE:
            return {"crashes": crashes, "attempts": row.attempts - (row.run == Run.SHARED)}
        # Its guilt is now plain, so the earlier crashes count as attempts too.
        delivery.attempt = max(row.attempts, crashes)
        error = WorkerCrashed(f"Worker {row.owner} died while running only this event.")
        columns = lines.failure_columns(delivery, Failure.of(error, delivery), row.owner)
        return columns | {"crashes": crashes}

    def _bury_exhausted(self, delivery: Delivery, row: FailedEvent, *, call_on_dead: bool) -> None:
        """The last attempt ended with its process, so another one has to write the dead letter."""
        name, _, text = row.error.partition(": ")
        kind = {k.__name__: k for k in (HandlerTimeout, WorkerCrashed)}.get(name, RuntimeError)
        failure = Failure(kind(text), row.cause, row.error, row.traceback)
        if not call_on_dead:
            failure = replace(failure, message=f"{row.error}\non_dead also ended its process.")
        self.applier.bury(delivery, failure, call_on_dead=call_on_dead, history=row.history)

    def _without_handler(self, delivery: Delivery, row: FailedEvent) -> None:
        assert delivery.message is not None
        if matches(delivery.message.type, directory.wanted_types(self.group)):
            note = "Waiting for a worker whose code handles this type. If none will, run migrate."
            self._change(row, due_at=DatabaseNow(random.uniform(1, 3)), error=row.error or note)
        elif row.attempts or row.first_dead_at:
            delivery.attempt = row.attempts
            error = Reject("The group no longer has a handler for this type.")
            self.applier.bury(delivery, Failure.of(error, delivery))
        else:
            lines.finish(row)
            outcomes.report(outcomes.SKIPPED, [delivery], "is no longer for this group")
