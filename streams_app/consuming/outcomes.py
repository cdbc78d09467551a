"""Report a committed outcome: one log line, a count and a signal."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from streams_app import logs, signals
from streams_app.consuming import chores
from streams_app.consuming.delivery import Delivery
from streams_app.consuming.failure import Failure
from streams_app.storage import tallies
from streams_app.text import printable

logger = logging.getLogger("streams_app.events")

PROCESSED, DUPLICATE, SKIPPED = "processed", "duplicate", "skipped"
QUEUED, RETRYING, DEAD = "queued", "retrying", "dead"
SIGNALS = {
    PROCESSED: signals.event_processed,
    DUPLICATE: signals.event_duplicate,
    SKIPPED: signals.event_skipped,
    QUEUED: signals.event_queued,
    RETRYING: signals.event_retrying,
    DEAD: signals.event_dead,
}
_LEVELS = {SKIPPED: logging.DEBUG, RETRYING: logging.WARNING, DEAD: logging.ERROR}


def report(
    outcome: str,
    deliveries: Sequence[Delivery],
    detail: str = "",
    *,
    failure: Failure | None = None,
    duration: float | None = None,
) -> None:
    if not deliveries:
        return
    group = deliveries[0].group
    record = partial(_count_and_log, outcome, deliveries, detail, failure, duration)
    if logs.only_writes_text(logger):
        chores.do_soon(record)
    else:
        record()
    signal = SIGNALS[outcome]
    if signal.receivers:
        common: dict[str, Any] = {"group": group.name, "error": failure and failure.error}
        common["duration"] = duration and duration / len(deliveries)
        for delivery in deliveries:
            event = None if delivery.error else delivery.event()
            signal.send_robust(group.stream.name, event=event, **common)


def _count_and_log(
    outcome: str,
    deliveries: Sequence[Delivery],
    detail: str,
    failure: Failure | None,
    duration: float | None,
) -> None:
    group = deliveries[0].group
    tallies.add(group.stream.name, group.name, outcome, len(deliveries))
    level = _LEVELS.get(outcome, logging.INFO)
    if not logger.isEnabledFor(level):
        return
    if failure is not None:
        detail = f"{detail}: {failure.summary}"
    elif duration is not None:
        detail = f"in {duration * 1000:.1f} ms"
    # A batch commits as one, so it gets one line.
    whole_batch = outcome == PROCESSED and len(deliveries) > 1
    for subject in [f"{len(deliveries)} events"] if whole_batch else map(_name, deliveries):
        # `logger.log` would walk the stack to find this line, for every event.
        text = f"{outcome} {group} {subject} {detail}"
        logger.handle(logger.makeRecord(logger.name, level, "", 0, text, (), None))


def _name(delivery: Delivery) -> str:
    message = delivery.message
    if message is None:
        return f"entry {delivery.entry.id}"
    return printable(f"{message.type} {message.business_id}".lstrip())
