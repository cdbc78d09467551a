"""The database's record of streams and groups, which outlives both Redis and any one release."""

from collections.abc import Iterable, Iterator
from typing import Any

from django.db.models import QuerySet

from streams_app.core.declarations import Group, StreamOptions, registry
from streams_app.core.hashing import UNPARTITIONED, hash64
from streams_app.db.aliases import home_alias
from streams_app.db.leases import WORKER_PREFIX, live_leases
from streams_app.db.transactions import guarded_transaction
from streams_app.models import GroupRecord, HandlerState, StreamRecord


def stream_records() -> QuerySet[StreamRecord]:
    return StreamRecord.objects.using(home_alias())


def group_records() -> QuerySet[GroupRecord]:
    return GroupRecord.objects.using(home_alias())


def group_identity(stream: str, group: str) -> int:
    return hash64(f"{stream}\0{group}")


def group_record(stream: str, group: str) -> QuerySet[GroupRecord]:
    return group_records().filter(identity=group_identity(stream, group))


def handler_states() -> QuerySet[HandlerState]:
    return HandlerState.objects.using(home_alias())


def partitions_ever(record: StreamRecord) -> list[int]:
    return [UNPARTITIONED] * record.was_unpartitioned + list(range(record.most_partitions))


def partitions_by_stream() -> dict[str, list[int]]:
    return {record.name: partitions_ever(record) for record in stream_records().order_by("name")}


def known_groups(stream: str) -> set[str]:
    return set(group_records().filter(stream=stream).values_list("name", flat=True))


def record_stream(stream: StreamOptions, partitions: int) -> None:
    record = stream_records().filter(name=stream.name)
    with guarded_transaction(home_alias()):
        new = StreamRecord(name=stream.name, keep=stream.keep, max_age=stream.max_age)
        stream_records().bulk_create([new], ignore_conflicts=True)
        if stream.name in registry.streams:
            record.update(keep=stream.keep, max_age=stream.max_age)
            if (announcements := f"{stream.name}:dlq") not in registry.streams:
                stream_records().filter(name=announcements).update(max_age=stream.max_age)
        if partitions == 1:
            record.update(was_unpartitioned=True)
        else:
            record.filter(most_partitions__lt=partitions).update(most_partitions=partitions)


def record_seen_groups(stream: str, names: Iterable[str]) -> None:
    new = [GroupRecord(identity=group_identity(stream, n), stream=stream, name=n) for n in names]
    if new:
        with guarded_transaction(home_alias()):
            group_records().bulk_create(new, ignore_conflicts=True)


def _served() -> Iterator[tuple[str, list[Any]]]:
    """Each live worker's name, with each of its `Lease.serves`."""
    workers = live_leases(home_alias()).filter(name__startswith=WORKER_PREFIX)
    for name, serves in workers.values_list("name", "serves"):
        yield from ((name.removeprefix(WORKER_PREFIX), group) for group in serves)


def live_workers() -> dict[tuple[str, str], dict[str, list[str]]]:
    """For each (stream, group), the subscriptions of each live worker, by its name."""
    found: dict[tuple[str, str], dict[str, list[str]]] = {}
    for name, (stream, group, subscriptions, *_) in _served():
        found.setdefault((stream, group), {})[name] = subscriptions
    return found


def workers_queuing_otherwise(group: Group) -> list[str]:
    own = (pair for pair in _served() if tuple(pair[1][:2]) == group.stored_as)
    return [name for name, served in own if served[3:] not in ([], [group.queued_by])]


def wanted_types(group: Group) -> list[str]:
    """What the current release or any live worker of the group subscribes to."""
    key = group.stored_as
    current = group_record(*key).values_list("subscriptions", flat=True)
    lists = [*current, *live_workers().get(key, {}).values()]
    return sorted({pattern for patterns in lists for pattern in patterns})
