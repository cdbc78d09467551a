"""What a drain has done, and what it has left."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from streams_app.consumer import event_loop, report
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.outcome import Kind
from streams_app.consumer.outcome import Outcome as RunOutcome
from streams_app.consumer.stored.transitions import rows_on
from streams_app.core.declarations import Group
from streams_app.event import Event
from streams_app.models import StoredEvent

_MOST_LISTED = 10


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What became of one event in one group.

    Attributes:
        group: The group's name.
        event: The event, or `None` if its entry cannot be decoded.
        error: What its handler raised, if anything.
    """

    group: str
    event: Event | None
    error: Exception | None


def _outcome_of(delivery: Delivery, error: Exception | None) -> Outcome:
    event = None if delivery.error else delivery.event()
    return Outcome(group=delivery.group.name, event=event, error=error)


@dataclass
class Drained:
    """What a `drain` did. Each attribute is a list of `Outcome`.

    Attributes:
        processed: The handler succeeded.
        duplicate: The event had been applied before.
        skipped: The group does not handle its type, or it was debounced.
        retrying: An attempt failed, and the event was to run again.
        dead: It became a dead letter.
        waiting: It still waits at the end, as for a retry, a rate, a snooze or a debounce.
    """

    processed: list[Outcome] = field(default_factory=list)
    duplicate: list[Outcome] = field(default_factory=list)
    skipped: list[Outcome] = field(default_factory=list)
    retrying: list[Outcome] = field(default_factory=list)
    dead: list[Outcome] = field(default_factory=list)
    waiting: list[Outcome] = field(default_factory=list, compare=False)
    _left: list[str] = field(default_factory=list, repr=False, compare=False)

    def assert_handled(self) -> None:
        """Fail if any event is a dead letter or still waits, and show the handler's error."""
        __tracebackhide__ = True
        if self._left:
            errors = (one.error for one in [*self.dead, *self.retrying])
            lines = "".join(f"\n  {line}" for line in self._left[:_MOST_LISTED])
            text = f"Events that were not handled: {len(self._left):,}.{lines}"
            raise AssertionError(text) from next(filter(None, errors), None)

    def _note_what_is_left(self, group: Group) -> None:
        stream, name = group.stored_as
        rows = rows_on(group.options.using).filter(stream=stream, group=name).order_by("id")
        for row in rows.filter(state__in=[StoredEvent.State.WAITING, StoredEvent.State.DEAD]):
            why = "is a dead letter"
            if row.state == row.State.WAITING:
                why = f"waits ({row.waits_for or 'turn'})"
                self.waiting.append(_outcome_of(Delivery.from_row(group, row), None))
            self._left.append(f"{group} {row.type} {row.business_id} {why}. {row.error}".strip())


@contextmanager
def recording(groups: Iterable[Group]) -> Iterator[Drained]:
    def record(outcome: RunOutcome) -> None:
        error = outcome.failure.error if outcome.failure else None
        for delivery in outcome.deliveries if outcome.kind is not Kind.DEFERRED else ():
            getattr(drained, outcome.kind).append(_outcome_of(delivery, error))

    drained = Drained()
    with event_loop.shared.used_by_this_thread(), report.observed_by(record):
        yield drained
    for group in groups:
        drained._note_what_is_left(group)
