"""The state of every stream and group, from the databases and, if it answers, from Redis."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import fields

from django.db.models import Count, F, Min, Q, QuerySet
from django.db.models.functions import Coalesce

from streams_app.broker import Broker, server
from streams_app.core import clock
from streams_app.core.declarations import registry
from streams_app.core.hashing import partition_numbers
from streams_app.core.masking import mask
from streams_app.core.notes import Owner
from streams_app.db import catalog, counters, paging, registration, schedules
from streams_app.db.aliases import home_alias, outbox_aliases
from streams_app.db.clock import DatabaseNow, database_now
from streams_app.db.leases import RELAY, live_leases
from streams_app.errors import BrokerError, BrokerUnavailable
from streams_app.models import AuditRecord, Lease, PartitionCursor, ScheduledEvent, StoredEvent
from streams_app.operations.actions import pauses
from streams_app.operations.awaited import open_breakers
from streams_app.operations.figures import (
    AuditStatus,
    OpenBreaker,
    OutboxStatus,
    ScheduleStatus,
    Status,
    Waiting,
    age,
)
from streams_app.operations.positions import Positions
from streams_app.outbox import backlog
from streams_app.outbox.cursor import lost_rows, unsent_rows
from streams_app.outbox.progress import Progress

MOST_NAMED = 10
"""Tenants or destinations, for each group or handler."""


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
    aliases = outbox_aliases()
    for alias in aliases:
        _add_outbox(status, alias)
        _add_stored_events(status, alias)
    for name, schedule in schedule_statuses():
        status.stream(name).schedules.append(schedule)
    for (name, event_type), count in sorted(counters.unhandled().items()):
        if not any(group.handler_for(event_type) for group in registry.groups_of(name)):
            status.stream(name).unhandled[event_type] = count
    _add_audits(status)
    _add_incidents(status)
    _add_positions(status, broker, streams, aliases)
    for stream in status.streams.values():
        stream.groups = dict(sorted(stream.groups.items()))
    return status


def schedule_statuses() -> Iterator[tuple[str, ScheduleStatus]]:
    """Each with its stream."""
    progress, now = schedules.published_through(), database_now(home_alias())
    for schedule in registry.schedules():
        first = schedule.next_after(progress.get(schedule, now))
        coming = clock.to_datetime(schedule.next_after(now))
        owed = clock.to_datetime(first) if first <= now else None
        yield schedule.stream, ScheduleStatus(schedule.type, schedule.when, coming, owed)


def _add_positions(
    status: Status, broker: Broker, streams: dict[str, list[int]], aliases: list[str]
) -> None:
    keep, owners = dict(catalog.stream_records().values_list("name", "keep")), dict[str, Owner]()
    cursors = defaultdict[str, list[PartitionCursor]](list)
    for cursor in (c for alias in aliases for c in PartitionCursor.objects.using(alias)):
        cursors[cursor.stream].append(cursor)
    each = [Positions(status.stream(name), cursors[name]) for name in streams]

    def with_redis(one: Positions, step: Callable[..., object], *arguments: object) -> None:
        try:
            if not status.redis_error and not one.stream.error:
                step(*arguments)
        except BrokerUnavailable as error:
            status.redis_error = str(error)
        except BrokerError as error:
            one.stream.error = str(error)

    try:
        server.ping(broker)
    except BrokerError as error:
        status.redis_error = str(error)
    for one in each:
        with_redis(one, one.inspect, broker, streams[one.stream.name])
    progress = Progress(registry.groups(), {n for numbers in streams.values() for n in numbers})
    for one in each:
        name = one.stream.name
        with_redis(one, one.add, progress, keep.get(name, registry.options_of(name).keep), owners)
        if status.redis_error or one.stream.error:
            one.add_without_redis(progress)


def _add_groups(status: Status) -> None:
    records = registration.recall()
    for group in registry.groups():
        refusal = registration.refusal(group, records)
        status.stream(group.stream.name).group(group.name).refusal = refusal or ""
    for record in records:
        group_status = status.stream(record.stream).group(record.name)
        group_status.paused = record.paused
        if record.paused:
            group_status.paused_at = (
                pauses(f"{record.stream}/{group_status.name}").values_list("time", flat=True).last()
            )
        # Each instance has a group of its own in a broadcast, and declares only that one.
        is_broadcast = record.starts_after is not None
        group_status.removed = bool(record.registered_at) and not (
            group_status.declared or is_broadcast
        )
    for (stream, name), workers in catalog.live_workers().items():
        status.stream(stream).group(name).workers = sorted(workers)
    for calls in live_leases(home_alias()).values_list("calls", flat=True):
        for stream, name, count in calls or ():
            status.stream(stream).group(name).running += count


def _add_audits(status: Status) -> None:
    groups = {catalog.group_identity(*group.stored_as): group for group in registry.groups()}
    names = [field.name for field in fields(AuditStatus)]
    for alias in {group.options.using for group in groups.values()}:
        for found in AuditRecord.objects.using(alias).values("group_identity", *names):
            if group := groups.get(found.pop("group_identity")):
                status.stream(group.stream.name).group(group.name).audit = AuditStatus(**found)


def _add_incidents(status: Status) -> None:
    for stream, _, time in counters.latest(counters.LOST):
        status.stream(stream).lost_at = max(status.stream(stream).lost_at or time, time)
    for stream, name, time in counters.latest(counters.REWOUND):
        if registry.find_group(stream, name):
            status.stream(stream).group(name).rewound_at = time


def _add_breakers(status: Status) -> None:
    now = clock.to_datetime(database_now(home_alias()))
    for state in open_breakers(registry.groups()):
        group = status.stream(state.stream).group(state.group)
        count = group.breaker_counts[state.handler] = group.breaker_counts.get(state.handler, 0) + 1
        if count <= MOST_NAMED:
            times = (now - state.opened_at, state.next_probe_at - now)
            open_for, next_in = (max(time.total_seconds(), 0) for time in times)
            group.breakers.append(
                OpenBreaker(
                    state.handler, mask(state.error), open_for, next_in, state.destination or ""
                )
            )


def _add_relay(status: Status, alias: str) -> OutboxStatus:
    lease = Lease.objects.using(alias).filter(name=RELAY).annotate(now=DatabaseNow()).first()
    alive = lease is not None and lease.expires_at > lease.now
    for name, error, since in lease.serves if lease and alive else ():
        stream = status.stream(name)
        stream.relay_error, stream.relay_error_at = error, clock.to_datetime(since)
    status.outboxes.append(
        OutboxStatus(alias, alive, min(lease.expires_at, lease.now) if lease else None)
    )
    return status.outboxes[-1]


def _add_outbox(status: Status, alias: str) -> None:
    outbox, now = _add_relay(status, alias), database_now(alias)
    for name in backlog.waits(alias):
        stream = status.stream(name)
        delayed = ScheduledEvent.objects.using(alias).filter(stream=name, partition=0)
        if scheduled := paging.count(delayed.filter(position__gt=now), "position"):
            stream.scheduled += scheduled
            stream.scheduled_on = stream.scheduled_on or alias
        for rows, order in (
            (unsent_rows(alias, name), "id"),
            (lost_rows(alias, name), "position"),
            (delayed.filter(position__lte=now), "position"),
        ):
            for oldest in rows.order_by(order).values_list("time", flat=True)[:1]:
                count = paging.count(rows, order)
                stream.unsent, outbox.unsent = stream.unsent + count, outbox.unsent + count
                stream.unsent_on = stream.unsent_on or alias
                stream.unsent_age = max(stream.unsent_age or 0, age(oldest))
    layouts = PartitionCursor.objects.using(alias).filter(generation__gt=0).order_by("generation")
    for name, in_force in dict(layouts.values_list("stream", "partitions")).items():
        stream, declared = status.stream(name), registry.streams.get(name)
        stream.partitions = in_force
        if declared and declared.partitions != in_force:
            stream.changing_to = declared.partitions


def _add_stored_events(status: Status, alias: str) -> None:
    waiting: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for rows in paging.windows(StoredEvent.objects.using(alias), "id"):
        _add_some_stored_events(status, rows)
        named = rows.filter(state=StoredEvent.State.WAITING, turn__gt=0, claim_expires_at=None)
        counts = named.values_list("stream", "group", "destination", "tenant").annotate(Count("id"))
        for stream, name, destination, tenant, count in counts:
            waiting[stream, name][destination or tenant or ""] += count
    for (stream, name), each in waiting.items():
        group = status.stream(stream).group(name)
        group.waiting = [Waiting(*pair) for pair in each.most_common(MOST_NAMED)]
        group.destinations_waiting = len(each)


def _add_some_stored_events(status: Status, rows: QuerySet[StoredEvent]) -> None:
    state = StoredEvent.State
    dead = rows.filter(state=state.DEAD).values_list("stream", "group")
    # An event that was given no key has one of its own, which no later event can share.
    keys = Count("active_queue", distinct=True, filter=~Q(key=F("event_id")))
    totals = dead.annotate(Count("id"), keys=keys, first=Min("updated_at"))
    for stream, name, count, holding, first in totals:
        group = status.stream(stream).group(name)
        group.dead += count
        group.held_keys += holding
        group.dead_since = min(group.dead_since or first, first)
    waiting = rows.filter(state=state.WAITING).values_list("stream", "group")
    # An event that was told to come back later is not late yet.
    chosen = [StoredEvent.Wait.SNOOZE, StoredEvent.Wait.DEBOUNCE]
    is_late = ~Q(waits_for__in=chosen, due_at__gt=DatabaseNow())
    since = Min(Coalesce("waiting_since", "created_at"), filter=is_late)
    can_run = Count("id", filter=Q(due_at__lte=DatabaseNow()) | Q(claim_expires_at__isnull=False))
    for stream, name, count, oldest, due in waiting.annotate(Count("id"), since=since, due=can_run):
        group = status.stream(stream).group(name)
        group.retrying += count
        group.due += due
        if oldest is not None:
            group.waits_since(clock.to_instant(oldest))
