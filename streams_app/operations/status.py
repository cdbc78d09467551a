"""The state of every stream and group, from the databases and, if it answers, from Redis."""

from dataclasses import dataclass, field
from datetime import datetime

from django.db.models import Count, Min, Q

from streams_app.broker import Broker, GroupState, KeyState, StreamKey, server
from streams_app.conf import get_settings
from streams_app.core import clock
from streams_app.core.declarations import registry
from streams_app.core.entries import id_instant, id_order, position_at
from streams_app.core.hashing import partition_numbers
from streams_app.db import catalog
from streams_app.db.aliases import home_alias, outbox_aliases
from streams_app.db.clock import DatabaseNow, database_now
from streams_app.db.leases import RELAY, live_leases
from streams_app.errors import BrokerError, BrokerUnavailable
from streams_app.models import FailedEvent, Lane, OutboxEvent

COUNTED_EXACTLY = 20_000


@dataclass
class OpenBreaker:
    handler: str
    error: str
    open_for: float
    next_probe_in: float


@dataclass
class GroupStatus:
    stream: str
    name: str
    database: str
    # False for a group that another service, or an earlier release, runs.
    declared: bool
    paused: bool = False
    workers: list[str] = field(default_factory=list)
    backlog: int | None = None
    backlog_is_estimate: bool = False
    pending: int | None = None
    retrying: int = 0
    dead: int = 0
    # The keys whose later events wait for a dead letter.
    held_keys: int = 0
    breakers: list[OpenBreaker] = field(default_factory=list)
    oldest_age: float | None = None
    blocks_trimming: bool = False

    def waits_since(self, instant: int) -> None:
        self.oldest_age = max(self.oldest_age or 0, _age(instant))


@dataclass
class StreamStatus:
    name: str
    partitions: int
    changing_to: int | None = None
    length: int | None = None
    error: str = ""
    unsent: int = 0
    unsent_age: float | None = None
    scheduled: int = 0
    groups: dict[str, GroupStatus] = field(default_factory=dict)

    def group(self, name: str) -> GroupStatus:
        if name not in self.groups:
            declared = registry.find_group(self.name, name)
            database = declared.options.using if declared else home_alias()
            self.groups[name] = GroupStatus(self.name, name, database, declared is not None)
        return self.groups[name]


@dataclass
class OutboxStatus:
    database: str
    relay_alive: bool
    unsent: int = 0


@dataclass
class Status:
    redis_error: str = ""
    streams: dict[str, StreamStatus] = field(default_factory=dict)
    outboxes: list[OutboxStatus] = field(default_factory=list)

    def stream(self, name: str) -> StreamStatus:
        if name not in self.streams:
            self.streams[name] = StreamStatus(name, registry.options_of(name).partitions)
        return self.streams[name]

    @property
    def groups(self) -> list[GroupStatus]:
        return [group for stream in self.streams.values() for group in stream.groups.values()]


def _age(instant: int | datetime) -> float:
    moment = clock.to_instant(instant) if isinstance(instant, datetime) else instant
    return max(clock.now() - moment, 0) / clock.SECOND


def all_streams() -> dict[str, list[int]]:
    """Every declared or recorded stream, by name, with the partitions it has ever had."""
    streams = catalog.partitions_by_stream()
    for name, options in registry.streams.items():
        streams[name] = sorted({*streams.get(name, ()), *partition_numbers(options.partitions)})
    return dict(sorted(streams.items()))


def collect(broker: Broker) -> Status:
    status = Status()
    streams = all_streams()
    for name in streams:
        status.stream(name)
    _add_groups(status)
    _add_breakers(status)
    for alias in outbox_aliases():
        _add_outbox(status, alias)
        _add_failed_events(status, alias)
    keep = dict(catalog.stream_records().values_list("name", "keep"))
    try:
        server.ping(broker)
        for name, partitions in streams.items():
            keys = [StreamKey(broker, name, partition) for partition in partitions]
            _add_keys(status.stream(name), keys, keep.get(name, registry.options_of(name).keep))
    except BrokerError as error:
        status.redis_error = str(error)
    for stream in status.streams.values():
        stream.groups = dict(sorted(stream.groups.items()))
    return status


def _add_groups(status: Status) -> None:
    for group in registry.groups():
        status.stream(group.stream.name).group(group.name)
    for stream, name, paused in catalog.group_records().values_list("stream", "name", "paused"):
        status.stream(stream).group(name).paused = paused
    for (stream, name), workers in catalog.live_workers().items():
        status.stream(stream).group(name).workers = sorted(workers)


def _add_breakers(status: Status) -> None:
    """Only those of today's handlers, since no worker would close any other."""
    groups = [group for group in registry.groups() if group.options.breaker]
    current = {group.handler_identity(h) for group in groups for h in group.handlers}
    states = catalog.handler_states().exclude(opened_at=None).order_by("handler")
    now = clock.to_datetime(database_now(home_alias()))
    for state in states:
        if state.identity in current:
            times = (now - state.opened_at, state.next_probe_at - now)
            seconds = [max(time.total_seconds(), 0) for time in times]
            group = status.stream(state.stream).group(state.group)
            group.breakers.append(OpenBreaker(state.handler, state.error, *seconds))


def _add_outbox(status: Status, alias: str) -> None:
    outbox = OutboxStatus(alias, live_leases(alias).filter(name=RELAY).exists())
    status.outboxes.append(outbox)
    state, rows = OutboxEvent.State, OutboxEvent.objects.using(alias).order_by()
    due = Q(state=state.SCHEDULED, position__lte=DatabaseNow())
    for ready in (Q(state__lt=state.SCHEDULED), due):
        totals = rows.filter(ready).values_list("stream").annotate(Count("id"), Min("time"))
        for name, count, oldest in totals:
            stream = status.stream(name)
            stream.unsent += count
            outbox.unsent += count
            stream.unsent_age = max(stream.unsent_age or 0, _age(oldest))
    future = rows.filter(state=state.SCHEDULED, position__gt=DatabaseNow())
    for name, count in future.values_list("stream").annotate(Count("id")):
        status.stream(name).scheduled += count
    layouts = Lane.objects.using(alias).filter(generation__gt=0).order_by("generation")
    for name, in_force in dict(layouts.values_list("stream", "partitions")).items():
        stream, declared = status.stream(name), registry.streams.get(name)
        stream.partitions = in_force
        if declared and declared.partitions != in_force:
            stream.changing_to = declared.partitions


def _add_failed_events(status: Status, alias: str) -> None:
    state, rows = FailedEvent.State, FailedEvent.objects.using(alias).order_by()
    dead = rows.filter(state=state.DEAD).values_list("stream", "group")
    for stream, name, count, holding in dead.annotate(Count("id"), Count("line", distinct=True)):
        group = status.stream(stream).group(name)
        group.dead += count
        group.held_keys += holding
    waiting = rows.filter(state=state.WAITING).values_list("stream", "group")
    # An event that was told to come back later is not late yet.
    chosen = [FailedEvent.Wait.SNOOZE, FailedEvent.Wait.DEBOUNCE]
    since = Min("updated_at", filter=~Q(waits_for__in=chosen, due_at__gt=DatabaseNow()))
    for stream, name, count, oldest in waiting.annotate(Count("id"), since=since):
        group = status.stream(stream).group(name)
        group.retrying += count
        if oldest is not None:
            group.waits_since(clock.to_instant(oldest))


def _add_keys(stream: StreamStatus, keys: list[StreamKey], keep: int) -> None:
    try:
        states = [key.inspect() for key in keys]
    except BrokerUnavailable:
        raise
    except BrokerError as error:
        stream.error = str(error)
        return
    stream.length = sum(state.length for state in states)
    for name in {name for state in states for name in state.groups}:
        stream.group(name)
    stalled = position_at(clock.now() - int(get_settings().alert_age * clock.SECOND))
    for key, state in zip(keys, states, strict=True):
        blocking = state.groups_blocking_trim(set(stream.groups), keep, stalled)
        for name, group in stream.groups.items():
            group.blocks_trimming |= name in blocking
            _add_position(
                group, key, state, state.groups.get(name, GroupState("0-0", 0, None, None))
            )


def _add_position(group: GroupStatus, key: StreamKey, state: KeyState, at: GroupState) -> None:
    group.pending = (group.pending or 0) + at.pending
    group.backlog = group.backlog or 0
    if at.oldest_pending:
        group.waits_since(id_instant(at.oldest_pending))
    if not state.first_id or id_order(at.last_delivered) >= id_order(state.last_id):
        return
    for entry in key.entries(f"({at.last_delivered}", count=1):
        group.waits_since(id_instant(entry.id))
    # Redis's own `lag` is wrong after trimming, so count the shorter side of the group.
    if id_order(at.last_delivered) < id_order(state.first_id):
        group.backlog += state.length
        return
    unread = key.count_between(f"({at.last_delivered}", state.last_id, COUNTED_EXACTLY)
    if unread >= COUNTED_EXACTLY:
        read = key.count_between("-", at.last_delivered, COUNTED_EXACTLY)
        if read < COUNTED_EXACTLY:
            unread = state.length - read
        else:
            unread = max(unread, min(at.lag or 0, state.length - read))
            group.backlog_is_estimate = True
    group.backlog += unread
