"""Make Redis free the bytes of erased entries.

XDEL only marks an entry. Its bytes go with the whole node that holds it, so the entries that may
share that node are deleted too, as soon as no group needs them. That is done again after a restart
or a failover of Redis, which may have undone it.
"""

from collections.abc import Callable, Iterator, Sequence

from django.db.models import QuerySet

from streams_app.broker import StreamKey, server
from streams_app.broker.server import NodeSize
from streams_app.conf import get_settings
from streams_app.core import clock, codec
from streams_app.core.chunks import CHUNK, in_chunks
from streams_app.core.declarations import registry
from streams_app.core.entries import Entry, id_order, position_at, to_position
from streams_app.db import catalog, identity
from streams_app.db.aliases import home_alias
from streams_app.db.clock import DatabaseNow
from streams_app.models import ErasedRange, PartitionCursor
from streams_app.outbox.cursor import anchors_of
from streams_app.outbox.progress import Progress

_PAGE = 10


def _ranges() -> QuerySet[ErasedRange]:
    return ErasedRange.objects.using(home_alias())


def _least_size(entry: Entry) -> int:
    """A node holds the fields' names only once, and a number in as little as one byte."""
    return sum(1 if value.lstrip(b"-").isdigit() else len(value) for value in entry.fields[1::2])


def _outward(key: StreamKey, start: str, *, backward: bool) -> Iterator[Entry]:
    while page := key.walk(start, _PAGE, backward=backward):
        yield from page
        start = f"({page[-1].id}"


def _furthest(key: StreamKey, entry_id: str, node: NodeSize, *, backward: bool) -> tuple[str, bool]:
    """The last entry on one side that may be in the same node, and whether it ends the stream."""
    size = 0
    for count, entry in enumerate(_outward(key, f"({entry_id}", backward=backward), 1):
        size += _least_size(entry)
        if size >= node.bytes or count >= node.entries:
            return entry_id, False
        entry_id = entry.id
    return entry_id, True


def note_neighbours(stream: str, key: StreamKey, entry_ids: Sequence[str]) -> None:
    """Call this before any of these is deleted, or each range would reach further than the last."""
    node, found = server.node_size(key.broker, key.name), list[ErasedRange]()
    for entry_id in entry_ids:
        if not found or id_order(entry_id) > id_order(found[-1].last_id):
            first, _ = _furthest(key, entry_id, node, backward=True)
            place = {"stream": stream, "partition": key.partition, "first_id": first}
            found.append(ErasedRange(**place, erased_at=DatabaseNow()))
        last, found[-1].is_open = _furthest(key, entry_id, node, backward=False)
        found[-1].last_id = entry_id if found[-1].is_open else last
    _ranges().bulk_create(found, batch_size=CHUNK)


def _dispensable(stream: str, key: StreamKey, aliases: Sequence[str]) -> Callable[[Entry], bool]:
    state = key.inspect()
    state = Progress(registry.groups_of(stream), [key.partition]).corrected(key.partition, state)
    through = state.acknowledged_by_all(catalog.known_groups(stream))
    if through is None:  # A first group may yet come, and only our own can be had from the outbox.
        tokens = set(map(identity.token_of, aliases))
        expired = position_at(clock.ago(get_settings().keep_outbox))
        return lambda e: (codec.origin(e.fields) or " ")[0] in tokens or to_position(e.id) < expired
    for alias in aliases:  # The relay would take an entry beyond its cursor for a loss.
        cursors = PartitionCursor.objects.using(alias).filter(
            stream=stream, partition=key.partition
        )
        through = min([through, *(c.acked_through for c in cursors if anchors_of(c))])
    return lambda entry: to_position(entry.id) <= through


def purge(stream: str, key: StreamKey, aliases: Sequence[str]) -> bool:
    """Return whether no erased entry is left in Redis's memory."""
    own = _ranges().filter(stream=stream, partition=key.partition)
    if not own.exists():
        return True
    run = server.run_id(key.broker, key.name) or "unknown"
    if not (ranges := list(own.exclude(freed_in=run))):
        return True
    may_go, node = _dispensable(stream, key, aliases), server.node_size(key.broker, key.name)
    freed = [one.id for one in ranges if _free(key, one, node, may_go)]
    for ids in in_chunks(freed):
        _ranges().filter(id__in=ids).update(freed_in=run)
    return len(freed) == len(ranges)


def expired() -> QuerySet[ErasedRange]:
    freed = _ranges().exclude(freed_in="")
    return freed.filter(erased_at__lt=DatabaseNow(-get_settings().keep_outbox))


def _free(
    key: StreamKey, one: ErasedRange, node: NodeSize, may_go: Callable[[Entry], bool]
) -> bool:
    if one.freed_in and not key.entries(one.first_id, one.last_id, count=1):
        return True
    is_open = one.is_open or one.freed_in  # A rollback may have made its node the last again.
    last, is_at_end = (
        _furthest(key, one.last_id, node, backward=False) if is_open else (one.last_id, False)
    )
    ids = []
    for entry in _outward(key, last, backward=True):
        if id_order(entry.id) < id_order(one.first_id):
            break
        if not may_go(entry):
            return False
        ids.append(entry.id)
    key.delete(ids)
    # A new entry may have joined the last node meanwhile.
    return not (is_at_end and key.walk(f"({last}", 1, backward=False))
