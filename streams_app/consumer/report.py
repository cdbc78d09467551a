"""Tell of a committed outcome: one count, log line and signal."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from django.conf import settings

from streams_app import signals
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.outcome import Kind, Outcome
from streams_app.core import clock
from streams_app.core.callbacks import reraise_interruption
from streams_app.core.declarations import registry
from streams_app.core.hashing import hash64
from streams_app.core.histograms import bucket_of
from streams_app.core.outages import current_traceback
from streams_app.core.text import printable
from streams_app.db import counters, periods
from streams_app.db.leftovers import OpenTransactions
from streams_app.errors import HandlerTimeout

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

_MOST_UNHANDLED_TYPES = 100
_unhandled: defaultdict[str, set[str]] = defaultdict(set)
"""By stream, the types that this process has logged."""

print_plainly: Callable[[list[str]], None] | None = None
"""Set while the log is our own console. A log record costs 3% of a quick handler's time."""
_observers: list[Callable[[Outcome], None]] = []


@contextmanager
def observed_by(observer: Callable[[Outcome], None]) -> Iterator[None]:
    """For our own listeners. Unlike a signal's receivers, they leave the database alone."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def runs_user_code() -> bool:
    """Whether a processed event is reported to a receiver or a log handler of the project's."""
    is_logged = print_plainly is None and logger.isEnabledFor(logging.INFO)
    return is_logged or bool(signals.event_processed.receivers)


def report(outcome: Outcome) -> None:
    if not (deliveries := outcome.deliveries):
        return
    counters.add(*deliveries[0].group.stored_as, outcome.kind, len(deliveries))
    _note_in_history(outcome)
    if outcome.kind is Kind.SKIPPED:
        _count_unhandled(deliveries)
    _log(outcome)
    for observer in _observers:
        observer(outcome)
    if SIGNALS[outcome.kind].receivers:
        for delivery in deliveries:
            _send_signal(outcome, delivery)


def _note_in_history(outcome: Outcome) -> None:
    first, seconds = outcome.deliveries[0], outcome.duration or outcome.failed_after
    if not (first.handler and first.message) or (seconds is None and not outcome.failure):
        return
    if outcome.failure and isinstance(outcome.failure.error, HandlerTimeout):
        seconds = seconds or first.handler.timeout
    with periods.lock:
        period = periods.current(*first.group.stored_as, first.handler.name)
        if outcome.kind is Kind.PROCESSED:
            period.done += len(outcome.deliveries)
        elif outcome.failure or outcome.parked_for is not None:  # The latter for its breaker.
            period.failed += len(outcome.deliveries)
        if seconds is None:
            return
        period.calls += 1
        period.seconds += seconds
        period.run_times[bucket_of(seconds)] += 1
        if first.attempt == 1:  # A batch counts as its oldest event.
            waited = (clock.now() - first.message.time) / clock.SECOND - seconds
            period.waits[bucket_of(waited)] += 1
        if seconds > period.slowest:
            period.slowest, period.slowest_event_id = seconds, first.message.id
            period.slowest_key_hash = hash64(first.message.key)


def _log(outcome: Outcome) -> None:
    level = _LEVELS.get(outcome.kind, logging.INFO)
    if not logger.isEnabledFor(level):
        return
    start = f"{outcome.kind} {outcome.deliveries[0].group}"
    lines = [f"{start} {text}" for text in _describe(outcome)]
    if settings.DEBUG and (failure := outcome.failure) and outcome.deliveries[0].attempt == 1:
        lines[-1] = f"{lines[-1]}\n{failure.traceback}".rstrip()
    if print_plainly and level == logging.INFO:
        print_plainly(lines)
    else:  # `logger.log` would walk the stack to find this line, for every event.
        for line in lines:
            logger.handle(logger.makeRecord(logger.name, level, "", 0, line, (), None))


def _send_signal(outcome: Outcome, delivery: Delivery) -> None:
    group, transactions = delivery.group, OpenTransactions()
    try:
        SIGNALS[outcome.kind].send_robust(
            group.stream.name,
            group=group.name,
            event=None if delivery.error else delivery.event(),
            error=outcome.failure and outcome.failure.error,
            duration=outcome.duration_of_each,
        )
    except BaseException as error:  # Django catches only an `Exception`.
        reraise_interruption(error)
        logger.error("A receiver of event_%s failed:\n%s", outcome.kind, current_traceback())
    if transactions.roll_back_new():
        logger.error(
            "A receiver of event_%s left a transaction open, which is undone.", outcome.kind
        )


def _count_unhandled(skipped: Sequence[Delivery]) -> None:
    """A type that no group here handles may be a producer's mistake, which nobody would notice."""
    group = skipped[0].group
    stream, known = group.stream.name, _unhandled[group.stream.name]
    for name, count in Counter(d.message.type for d in skipped if d.message).items():
        if any(other.handler_for(name) for other in registry.groups_of(stream)):
            continue
        if name not in known and len(known) < _MOST_UNHANDLED_TYPES:
            known.add(name)
            logger.info("No group here handles the type %s of stream %s", ascii(name), stream)
        shown = name if name in known else "(other types)"
        counters.add(*group.stored_as, counters.UNHANDLED, count, shown)


def _describe(outcome: Outcome) -> list[str]:
    deliveries, detail = outcome.deliveries, outcome.detail
    if outcome.failure is not None:
        detail = f"{detail}: {outcome.failure.summary}"
    elif outcome.duration is not None:
        detail = f"in {outcome.duration * 1000:.1f} ms"
    # A batch commits as one, so it gets one line.
    if outcome.kind is Kind.PROCESSED and len(deliveries) > 1:
        return [f"{len(deliveries)} events {detail}"]
    return [f"{_name(delivery)} {detail}{_if_too_new(delivery)}" for delivery in deliveries]


def _if_too_new(delivery: Delivery) -> str:
    return f", on a worker that knows version {delivery.version}" if delivery.is_too_new else ""


def _name(delivery: Delivery) -> str:
    message = delivery.message
    if message is None:
        return f"entry {delivery.entry.id}"
    return printable(f"{message.type} {message.business_id}".lstrip())
