"""Which of a stream's events a group is owed at all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from streams_app.consumer.delivery import Delivery
from streams_app.core.declarations import matches
from streams_app.core.entries import id_instant

if TYPE_CHECKING:
    from streams_app.db.skip_marks import Skipped


class Start(NamedTuple):
    """Where a group with `start="new"` began."""

    time: int
    last_rows: Mapping[str, int]
    """Of each outbox, by its database's token."""

    def is_after(self, delivery: Delivery) -> bool:
        """A producer's clock may be slow, so the event's time alone cannot make it old."""
        assert delivery.message is not None
        if delivery.message.time >= self.time:
            return False
        token, row_id = delivery.origin or ("", 0)
        return id_instant(delivery.entry.id) < self.time or row_id <= self.last_rows.get(token, -1)


@dataclass(frozen=True, kw_only=True)
class Subscription:
    """With no arguments, it has all of the stream's past, as `stream_replay` asks."""

    start: Start | None = None
    other_types: Sequence[str] = ()
    """What a newer release handles, though this one may not."""
    skipped: "Sequence[Skipped]" = ()

    def wants(self, delivery: Delivery) -> bool:
        if (message := delivery.message) is None:
            return True
        if message.context.for_group not in ("", delivery.group.stored_name):
            return False
        if self.start is not None and self.start.is_after(delivery):
            return False
        if self.skipped and any(self._passed_over(delivery, message.type)):
            return False
        return self.has_type(delivery)

    def has_type(self, delivery: Delivery) -> bool:
        if delivery.handler or delivery.error or delivery.is_too_new or not delivery.message:
            return True
        return matches(delivery.message.type, self.other_types)

    def _passed_over(self, delivery: Delivery, event_type: str) -> Iterator[bool]:
        """What was skipped stays so if it comes again, since later events may have been applied."""
        for partition, through, subscriptions in self.skipped:
            if partition == delivery.entry.partition and delivery.first_position <= through:
                yield not matches(event_type, subscriptions)
