"""Prometheus metrics. Needs the `prometheus` extra."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from prometheus_client import REGISTRY, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from streams_app import signals
from streams_app.broker import Broker
from streams_app.consuming.outcomes import PROCESSED, SIGNALS
from streams_app.declarations import registry
from streams_app.operations import status
from streams_app.storage.databases import DATABASE_ERRORS, close_connections

_GROUP_GAUGES = {
    "backlog": ("backlog", "Entries that the group has not read"),
    "pending": ("pending", "Entries in the group's PEL"),
    "retrying": ("retrying", "Events that wait in the database"),
    "dead_letters": ("dead", "Dead letters"),
    "paused": ("paused", "1 while the group is paused"),
}
_STREAM_GAUGES = {
    "length": ("length", "Entries in Redis"),
    "outbox_unsent": ("unsent", "Events that are due and not yet in Redis"),
    "outbox_scheduled": ("scheduled", "Delayed events that are not yet due"),
}


def _gauge(name: str, text: str, labels: list[str], samples: list[Any]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"streams_{name}", text, labels=labels)
    for *values, number in samples:
        if number is not None:
            family.add_metric(values, float(number))
    return family


class StatusCollector(Collector):
    """The figures of `stream_status`, read at each scrape. Every process reports the same."""

    def describe(self) -> list[GaugeMetricFamily]:
        return []  # Otherwise registering would run `collect`.

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            with Broker() as broker:
                now = status.collect(broker)
        except DATABASE_ERRORS:
            close_connections()
            now = None
        yield _gauge("database_up", "1 if the database answers", [], [(now is not None,)])
        if now is None:
            return
        yield _gauge("redis_up", "1 if Redis answers", [], [(not now.redis_error,)])
        relays = [(outbox.database, outbox.relay_alive) for outbox in now.outboxes]
        yield _gauge("relay_up", "1 if a relay leads", ["database"], relays)
        streams, groups, labels = list(now.streams.values()), now.groups, ["stream", "group"]
        for name, (field, text) in _STREAM_GAUGES.items():
            yield _gauge(name, text, ["stream"], [(s.name, getattr(s, field)) for s in streams])
        ages: list[Any] = [(stream.name, stream.unsent_age or 0) for stream in streams]
        yield _gauge("outbox_age_seconds", "Age of the oldest unsent event", ["stream"], ages)
        for name, (field, text) in _GROUP_GAUGES.items():
            yield _gauge(
                name, text, labels, [(g.stream, g.name, getattr(g, field)) for g in groups]
            )
        ages = [(group.stream, group.name, group.oldest_age or 0) for group in groups]
        yield _gauge("oldest_age_seconds", "Age of the oldest waiting event", labels, ages)
        workers = [(g.stream, g.name, len(g.workers)) for g in groups if g.declared]
        yield _gauge("workers", "Live workers", labels, workers)


@cache
def install() -> None:
    """Add this process's counters and the status gauges to the default registry."""
    events = Counter("streams_events", "Outcomes", ["stream", "group", "outcome"])
    seconds = Histogram("streams_handler_seconds", "Time to apply an event", ["stream", "group"])
    sent = Counter("streams_sent", "Events sent to Redis", ["stream"])
    losses = Counter("streams_losses", "Times that Redis was found to have lost data", ["stream"])
    resent = Counter("streams_resent", "Events queued for resending", ["stream"])
    # A series that starts at 1 shows no increase, so the first loss would raise no alert.
    for name in registry.streams:
        losses.labels(name)
    for declared in registry.groups():
        for outcome in SIGNALS:
            events.labels(declared.stream.name, declared.name, outcome)

    def count_outcome(
        outcome: str, sender: str, group: str, duration: float, **kwargs: Any
    ) -> None:
        events.labels(sender, group, outcome).inc()
        if outcome == PROCESSED:
            seconds.labels(sender, group).observe(duration)

    def count_sent(sender: str, count: int, **kwargs: Any) -> None:
        sent.labels(sender).inc(count)

    def count_loss(sender: str, count: int, **kwargs: Any) -> None:
        losses.labels(sender).inc()
        resent.labels(sender).inc(count)

    for outcome, signal in SIGNALS.items():
        receiver = partial(count_outcome, outcome)
        signal.connect(receiver, weak=False, dispatch_uid="streams_app.metrics")
    signals.events_sent.connect(count_sent, weak=False)
    signals.loss_detected.connect(count_loss, weak=False)
    REGISTRY.register(StatusCollector())
