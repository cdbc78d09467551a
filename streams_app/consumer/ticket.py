"""A run on its way from the dispatcher to a runner and back."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from streams_app.consumer.delivery import Delivery, Run
from streams_app.consumer.outcome import Kind, Outcome
from streams_app.consumer.scheduler import Place


def fact_lock(delivery: Delivery) -> Hashable | None:
    """With no transaction, the unique index cannot keep two events of one business ID apart."""
    is_needed = delivery.handler and not delivery.handler.atomic
    return delivery.dedup_row[:2] if is_needed and delivery.dedup_row else None


@dataclass(eq=False, slots=True, kw_only=True)
class Ticket(Place):
    run: Run
    server: str
    """The database server that it was planned on. Its outcome counts on no other."""
    outcome: Outcome | None = None
    ended_at: float = 0.0
    is_reviewed: bool = False
    is_recorded: bool = False

    @classmethod
    def of(cls, run: Run, turn: int, server: str, expires_at: float) -> "Ticket":
        locks: set[Hashable] = {delivery.queue for delivery in run}
        if run[0].handler and not run[0].handler.atomic:
            locks.update(filter(None, map(fact_lock, run)))
        return cls(locks, turn, len(run), expires_at, run=run, server=server)

    def part(self, run: Run) -> "Ticket":
        """Of its batch. Parts that have to wait must not come back as one, or that never ends."""
        for delivery in run:
            delivery.batch_limit, delivery.dedup_checked = len(run), False
        return Ticket.of(run, self.turn, self.server, math.inf)

    @property
    def would_be_repeated(self) -> bool:
        """Its handler has succeeded, and nothing on record says so yet."""
        return bool(self.outcome and self.outcome.kind is Kind.PROCESSED) and not self.is_recorded

    @property
    def result(self) -> Outcome:
        assert self.outcome is not None
        return self.outcome
