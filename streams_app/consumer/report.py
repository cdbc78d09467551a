"""Tell of a committed outcome: one count, log line and signal."""

import logging
from collections.abc import Callable

from streams_app import signals
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.outcome import Kind, Outcome
from streams_app.core.text import printable
from streams_app.db import counters

logger = logging.getLogger("streams_app.events")

SIGNALS = {
    Kind.PROCESSED: signals.event_processed,
    Kind.DUPLICATE: signals.event_duplicate,
    Kind.SKIPPED: signals.event_skipped,
    Kind.DEFERRED: signals.event_queued,
    Kind.RETRYING: signals.event_retrying,
    Kind.DEAD: signals.event_dead,
}
_LEVELS = {Kind.SKIPPED: logging.DEBUG, Kind.RETRYING: logging.WARNING, Kind.DEAD: logging.ERROR}

print_plainly: Callable[[str], None] | None = None
"""Set while the log is our own console. A log record costs 3% of a quick handler's time."""


def report(outcome: Outcome) -> None:
    kind, deliveries = outcome.kind, outcome.deliveries
    if not deliveries:
        return
    group = deliveries[0].group
    counters.add(*group.stored_as, kind, len(deliveries))
    level = _LEVELS.get(kind, logging.INFO)
    if logger.isEnabledFor(level):
        _log(outcome, level)
    signal = SIGNALS[kind]
    if signal.receivers:
        error = outcome.failure and outcome.failure.error
        duration = outcome.duration and outcome.duration / len(deliveries)
        for delivery in deliveries:
            event = None if delivery.error else delivery.event()
            signal.send_robust(
                group.stream.name, group=group.name, event=event, error=error, duration=duration
            )


def _log(outcome: Outcome, level: int) -> None:
    deliveries, detail = outcome.deliveries, outcome.detail
    if outcome.failure is not None:
        detail = f"{detail}: {outcome.failure.summary}"
    elif outcome.duration is not None:
        detail = f"in {outcome.duration * 1000:.1f} ms"
    # A batch commits as one, so it gets one line.
    whole_batch = outcome.kind is Kind.PROCESSED and len(deliveries) > 1
    for subject in [f"{len(deliveries)} events"] if whole_batch else map(_name, deliveries):
        text = f"{outcome.kind} {deliveries[0].group} {subject} {detail}"
        if print_plainly and level == logging.INFO:
            print_plainly(text)
        else:  # `logger.log` would walk the stack to find this line, for every event.
            logger.handle(logger.makeRecord(logger.name, level, "", 0, text, (), None))


def _name(delivery: Delivery) -> str:
    message = delivery.message
    if message is None:
        return f"entry {delivery.entry.id}"
    return printable(f"{message.type} {message.business_id}".lstrip())
