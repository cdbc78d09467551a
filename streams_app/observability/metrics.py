"""Prometheus metrics. Needs the `prometheus` extra."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    REGISTRY,
    Counter,
    Histogram,
    Metric,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from streams_app import signals
from streams_app.broker import Broker
from streams_app.consumer import report
from streams_app.consumer.outcome import Kind, Outcome
from streams_app.core.declarations import registry
from streams_app.db.connections import close_connections
from streams_app.db.errors import DATABASE_ERRORS
from streams_app.observability.totals import Totals
from streams_app.operations import health, status
from streams_app.operations.figures import AuditStatus, GroupStatus

_GROUP_GAUGES = {
    "backlog": ("backlog", "Entries that the group has not read"),
    "pending": ("pending", "Entries in the group's PEL"),
    "running": ("running", "Calls in flight"),
    "destinations_waiting": (
        "destinations_waiting",
        "Tenants or destinations with events that wait in the database",
    ),
    "retrying": ("retrying", "Events that wait in the database"),
    "dead_letters": ("dead", "Dead letters"),
    "held_keys": ("held_keys", "Keys whose later events wait for a dead letter"),
    "paused": ("paused", "1 while the group is paused"),
}
_AUDIT_GAUGES: dict[str, tuple[Callable[[AuditStatus], float | None], str]] = {
    "audit_checked": (attrgetter("checked"), "Events that the continuous audit has accounted for"),
    "audit_repaired": (attrgetter("repaired"), "Missed events that the audit has queued"),
    "audit_holes": (attrgetter("holes"), "Events that the last stream_audit found with no outcome"),
    "audit_time_seconds": (
        lambda a: a.last_at.timestamp() if a.last_at else None,
        "When the audit last had events to check",
    ),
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


def _ready(group: GroupStatus, unsent: int) -> int:
    in_redis = (group.backlog or 0) + (group.pending or 0)
    return 0 if group.paused else unsent + in_redis + group.due


def _buckets() -> list[float]:
    """From a quarter of a millisecond to the longest timeout."""
    timeouts = [handler.timeout for group in registry.groups() for handler in group.handlers]
    longest = max(timeouts, default=300.0)
    steps = [round(step * 10.0**power, 6) for power in range(-4, 6) for step in (2.5, 5, 10)]
    return [*(step for step in steps if step < longest), longest]


class StatusCollector(Collector):
    """The figures of `stream_status`, read at each scrape. Every process reports the same."""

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
        verdict = health.judge(now)
        yield _gauge("healthy", "1 if `stream_status --check` would pass", [], [(verdict.passes,)])
        found = {
            (p.code, p.subject, str(p.urgent).lower()): p.since.timestamp() if p.since else math.nan
            for p in verdict.problems
        }
        samples = [(*labels, since) for labels, since in found.items()]
        yield _gauge(
            "problem_since_seconds", "When it began", ["code", "subject", "urgent"], samples
        )
        relays = [(outbox.database, outbox.relay_alive) for outbox in now.outboxes]
        yield _gauge("relay_up", "1 if a relay leads", ["database"], relays)
        streams, groups, labels = list(now.streams.values()), now.groups, ["stream", "group"]
        for name, (field, text) in _STREAM_GAUGES.items():
            yield _gauge(name, text, ["stream"], [(s.name, getattr(s, field)) for s in streams])
        ages: list[Any] = [(stream.name, stream.unsent_age or 0) for stream in streams]
        yield _gauge("outbox_age_seconds", "Age of the oldest unsent event", ["stream"], ages)
        unhandled = [(s.name, *pair) for s in streams for pair in s.unhandled.items()]
        text = "Events of the last day whose type no group handles"
        yield _gauge("unhandled", text, ["stream", "type"], unhandled)
        for name, (field, text) in _GROUP_GAUGES.items():
            yield _gauge(
                name, text, labels, [(g.stream, g.name, getattr(g, field)) for g in groups]
            )
        ages = [(group.stream, group.name, group.oldest_age or 0) for group in groups]
        yield _gauge("oldest_age_seconds", "Age of the oldest waiting event", labels, ages)
        ready = [(g.stream, g.name, _ready(g, now.streams[g.stream].unsent)) for g in groups]
        yield _gauge(
            "ready", "Events that a worker could take now, wherever they wait", labels, ready
        )
        workers = [(g.stream, g.name, len(g.workers)) for g in groups if g.declared]
        yield _gauge("workers", "Live workers", labels, workers)
        counts = [(g.stream, g.name, g.breakers_open) for g in groups if g.declared]
        yield _gauge("breakers_open", "Open breakers, of handlers and destinations", labels, counts)
        for name, (read, text) in _AUDIT_GAUGES.items():
            yield _gauge(
                name,
                text,
                labels,
                [(g.stream, g.name, read(g.audit)) for g in groups if g.declared],
            )
        # Never by destination, since there may be any number of those.
        soonest = {
            (g.stream, g.name, one.handler, one.error.partition(":")[0]): one.next_probe_in
            for g in groups
            for one in sorted(g.breakers, key=attrgetter("next_probe_in"), reverse=True)
        }
        probes = [(*names, seconds) for names, seconds in soonest.items()]
        text = "For each handler with an open breaker, the time until its next probe"
        yield _gauge("breaker_next_probe_seconds", text, [*labels, "handler", "error"], probes)


class Metrics:
    """This process's counters. They are in the default registry, beside the project's own."""

    def __init__(self) -> None:
        self.children = Totals()
        by_group = ["stream", "group"]
        self._events = Counter("streams_events", "Outcomes", [*by_group, "outcome"])
        self._seconds = Histogram(
            "streams_handler_seconds", "Time to apply an event", by_group, buckets=_buckets()
        )
        self._sent = Counter("streams_sent", "Events sent to Redis", ["stream"])
        self._losses = Counter("streams_losses", "Times that Redis had lost data", ["stream"])
        self._resent = Counter("streams_resent", "Events queued for resending", ["stream"])
        # A series that starts at 1 shows no increase, so the first loss would raise no alert.
        for name in registry.streams:
            self._losses.labels(name)
        for group in registry.groups():
            for kind in Kind:
                self._events.labels(group.stream.name, group.name, kind)
        self._undo = ExitStack()
        for metric in (self._events, self._seconds, self._sent, self._losses, self._resent):
            self._undo.callback(REGISTRY.unregister, metric)
        receivers = {signals.events_sent: self._count_sent, signals.loss_detected: self._count_loss}
        for signal, receiver in receivers.items():
            signal.connect(receiver, weak=False)
            self._undo.callback(signal.disconnect, receiver)
        self._undo.enter_context(report.observed_by(self._count_outcome))

    def close(self) -> None:
        self._undo.close()

    def _count_outcome(self, outcome: Outcome) -> None:
        group = outcome.deliveries[0].group
        self._events.labels(group.stream.name, group.name, outcome.kind).inc(
            len(outcome.deliveries)
        )
        if (seconds := outcome.duration_of_each) is not None:
            for _ in outcome.deliveries:
                self._seconds.labels(group.stream.name, group.name).observe(seconds)

    def _count_sent(self, sender: str, count: int, **kwargs: Any) -> None:
        self._sent.labels(sender).inc(count)

    def _count_loss(self, sender: str, count: int, **kwargs: Any) -> None:
        self._losses.labels(sender).inc()
        self._resent.labels(sender).inc(count)

    def read(self) -> list[Metric]:
        """What a child sends to its supervisor."""
        return list(REGISTRY.collect())

    def render(self) -> tuple[str, bytes]:
        """The content type and the body of a scrape."""
        own = generate_latest(self.children or REGISTRY)
        return CONTENT_TYPE_LATEST, own + generate_latest(StatusCollector())
