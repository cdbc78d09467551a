"""Decide what becomes of each entry that has no earlier one pending for its key."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Protocol

from streams_app import clock
from streams_app.consuming import lines, outcomes, receipts
from streams_app.consuming.applier import Applier
from streams_app.consuming.delivery import Delivery
from streams_app.declarations import matches
from streams_app.storage import directory, sql


class Progress(Protocol):
    def begin(self, deliveries: Sequence[Delivery]) -> bool:
        """Return whether these may be started."""

    def settle(self, deliveries: Sequence[Delivery]) -> None:
        """These have a committed outcome."""


class Dispatcher:
    def __init__(self, applier: Applier) -> None:
        self.applier = applier
        self.group = group = applier.group
        self.queued = 0
        self._occupied: set[int] = set()
        self._table_in_use = False
        self._starts_at: int | None = None
        if group.options.start == "new":
            record = directory.group_record(group.stream.name, group.name).first()
            if record and record.registered_at:
                # A flat entry's time has only milliseconds.
                self._starts_at = clock.to_instant(record.registered_at) // 1000 * 1000

    def dispatch(self, deliveries: Sequence[Delivery], progress: Progress) -> None:
        """`deliveries` must be in stream order. Those not settled on return were not started."""
        todo = self._divert(self.sift(deliveries, progress), progress)
        # In one tight loop this costs half of what it does between round trips.
        for delivery in todo:
            if delivery.handler and not callable(delivery.handler.once_per):
                receipts.has_receipt(delivery)
        for run in self._runs(todo):
            if not progress.begin(run):
                return
            self._apply(run, progress)

    def sift(self, deliveries: Sequence[Delivery], progress: Progress) -> list[Delivery]:
        """Settle what this group does not want or already has a row for, and return the rest."""
        wanted_types = None
        skipped: list[Delivery] = []
        wanted: list[Delivery] = []
        for delivery in deliveries:
            message = delivery.message
            if message and self._starts_at is not None and message.time < self._starts_at:
                skipped.append(delivery)
            elif message and not delivery.error and delivery.handler is None:
                # Asked after the read: a newer release may have subscribed a moment ago.
                if wanted_types is None:
                    wanted_types = directory.wanted_types(self.group)
                (wanted if matches(message.type, wanted_types) else skipped).append(delivery)
            else:
                wanted.append(delivery)
        self._done(outcomes.SKIPPED, skipped, "is not for this group", progress)
        self._occupied = set()
        group = self.group
        if wanted and not self._table_in_use:
            alias = group.options.using
            self._table_in_use = sql.has_failed_events(alias, group.stream.name, group.name)
        if not wanted or not self._table_in_use:
            return wanted
        stored, self._occupied = lines.already_stored(wanted)
        repeats = [delivery for delivery in wanted if delivery.identity in stored]
        self._done(outcomes.DUPLICATE, repeats, "is already stored", progress)
        return [delivery for delivery in wanted if delivery.identity not in stored]

    def recheck_table(self) -> None:
        self._table_in_use = False

    def _done(
        self, outcome: str, done: Sequence[Delivery], detail: str, progress: Progress
    ) -> None:
        if done:
            progress.settle(done)
            outcomes.report(outcome, done, detail)

    def _must_wait(self, delivery: Delivery) -> bool:
        if delivery.error is not None:
            return False
        if delivery.redelivered or delivery.handler is None:
            return True
        return bool(self._occupied) and delivery.line in self._occupied

    def _divert(self, deliveries: list[Delivery], progress: Progress) -> list[Delivery]:
        """Move what cannot run straight from Redis into the database, and return the rest."""
        if not any(map(self._must_wait, deliveries)):
            return deliveries
        diverted, rest = [], []
        leaving, staying = set(), set()
        for delivery in deliveries:
            follows = delivery.error is None and delivery.line in leaving
            if delivery.line not in staying and (follows or self._must_wait(delivery)):
                diverted.append(delivery)
                leaving.add(delivery.line)
            else:
                rest.append(delivery)
                staying.add(delivery.line)
        self.enqueue(diverted, progress)
        return rest

    def enqueue(self, deliveries: Sequence[Delivery], progress: Progress) -> None:
        """Store what `sift` has just returned, to be run from the database."""
        # A `once_per` function may be what killed the last worker, so its attempt comes first.
        safe = [
            d
            for d in deliveries
            if not (d.redelivered and d.handler and callable(d.handler.once_per))
        ]
        repeats = receipts.duplicates(self.group, safe)
        self._done(outcomes.DUPLICATE, list(repeats), "was already applied", progress)
        fresh = [delivery for delivery in deliveries if delivery not in repeats]
        lines.enqueue(fresh, self._occupied)
        self.queued += len(fresh)
        self._done(outcomes.QUEUED, fresh, "will run from the database, in its turn", progress)

    def _runs(self, deliveries: list[Delivery]) -> Iterator[list[Delivery]]:
        """Single events and batches. A batch passes over other events, but never its own keys."""
        queue = deque(deliveries)
        while queue:
            first = queue.popleft()
            size = first.handler and first.handler.batch
            if not size or first.redelivered or not receipts.has_receipt(first):
                yield [first]
                continue
            run, facts = [first], {first.receipt[:2]}
            passed: list[Delivery] = []
            passed_keys: set[bytes] = set()
            while queue and len(run) < size:
                other = queue.popleft()
                if (
                    other.handler is first.handler
                    and not other.redelivered
                    and not (passed_keys and other.order_key in passed_keys)
                    and receipts.has_receipt(other)
                    and other.receipt[:2] not in facts
                ):
                    run.append(other)
                    facts.add(other.receipt[:2])
                else:
                    passed.append(other)
                    passed_keys.add(other.order_key)
            queue.extendleft(reversed(passed))
            yield run

    def _apply(self, run: list[Delivery], progress: Progress, *, whole: bool = True) -> None:
        run = self._divert(run, progress)
        if len(run) == 1:
            if self.applier.apply(run[0]):
                self._occupied.add(run[0].line)
                self.queued += 1
            progress.settle(run)
        elif run and self.applier.apply_batch(run):
            progress.settle(run)
        elif run:
            self._split(run, progress, whole=whole)

    def _split(self, run: list[Delivery], progress: Progress, *, whole: bool) -> None:
        """Halve a failed batch until the bad events stand alone. Only they use an attempt."""
        repeats = receipts.duplicates(self.group, run) if whole else set()
        self._done(outcomes.DUPLICATE, list(repeats), "was already applied", progress)
        rest = [delivery for delivery in run if delivery not in repeats]
        middle = len(rest) // 2
        for part in [rest] if repeats else [rest[:middle], rest[middle:]]:
            if not self.applier.activity.stopping.is_set():
                self._apply(part, progress, whole=False)
