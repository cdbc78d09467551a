"""What became of a run, as a value."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from types import MappingProxyType
from typing import Any, NamedTuple

from streams_app.consumer.delivery import Delivery
from streams_app.consumer.failure import Failure


class Kind(StrEnum):
    """The values are the words in logs, counters and metrics."""

    PROCESSED = "processed"
    DUPLICATE = "duplicate"
    SKIPPED = "skipped"
    DEFERRED = "queued"
    RETRYING = "retrying"
    DEAD = "dead"


class Outcome(NamedTuple):
    kind: Kind
    deliveries: Sequence[Delivery]
    detail: str = ""
    duration: float | None = None
    failure: Failure | None = None
    wait: float | None = None
    """Seconds until it is due. None for a deferred event that only waits its turn."""
    call_on_dead: bool = True
    columns: Mapping[str, Any] = MappingProxyType({})
    """What its row should hold other than the usual."""

    @property
    def holds_key(self) -> bool:
        """Whether later events of its key must wait."""
        if self.kind is Kind.DEAD:
            return self.deliveries[0].group.options.strict
        return self.kind is Kind.DEFERRED or self.kind is Kind.RETRYING


def already_applied(deliveries: Sequence[Delivery]) -> Outcome:
    return Outcome(Kind.DUPLICATE, deliveries, "was already applied")


def in_its_turn(deliveries: Sequence[Delivery]) -> Outcome:
    return Outcome(Kind.DEFERRED, deliveries, "will run from the database, in its turn")


def retrying(delivery: Delivery, failure: Failure, wait: float, **columns: Any) -> Outcome:
    assert delivery.handler is not None
    detail = f"in {wait:.1f} s, after attempt {delivery.attempt}/{delivery.handler.max_attempts}"
    return Outcome(Kind.RETRYING, [delivery], detail, failure=failure, wait=wait, columns=columns)


def dead(
    delivery: Delivery, failure: Failure, *, call_on_dead: bool = True, **columns: Any
) -> Outcome:
    detail = f"after attempt {columns.get('attempts', delivery.attempt)}"
    return Outcome(
        Kind.DEAD, [delivery], detail, failure=failure, call_on_dead=call_on_dead, columns=columns
    )
