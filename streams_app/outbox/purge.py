"""Make Redis free the bytes of erased entries.

XDEL only marks an entry. Its bytes go with the whole node that holds it, so the entries that may
share that node are deleted too, as soon as no group needs them.
"""

from collections.abc import Callable, Iterator, Sequence

from django.db.models import QuerySet

from streams_app.broker import StreamKey, server
from streams_app.broker.server import NodeSize
from streams_app.conf import get_settings
from streams_app.core import clock, codec
from streams_app.core.declarations import registry
from streams_app.core.entries import Entry, position_at, to_position
from streams_app.db import catalog, identity, paging
from streams_app.db.aliases import home_alias
from streams_app.models import ErasedEntry, PartitionCursor
from streams_app.outbox.cursor import anchors_of
from streams_app.outbox.progress import Progress

_PAGE = 10


def erased_entries() -> QuerySet[ErasedEntry]:
    return ErasedEntry.objects.using(home_alias())


def _least_size(entry: Entry) -> int:
    """A node holds the fields' names only once, and a number in as little as one byte."""
    return sum(1 if value.lstrip(b"-").isdigit() else len(value) for value in entry.fields[1::2])


def _outward(key: StreamKey, entry_id: str, *, backward: bool) -> Iterator[Entry]:
    while page := key.beside(entry_id, _PAGE, backward=backward):
        yield from page
        entry_id = page[-1].id


def _neighbours(entries: Iterator[Entry], node: NodeSize) -> tuple[list[Entry], bool]:
    """Those on one side that may be in the same node, and whether they end the stream."""
    found, size = list[Entry](), 0
    for entry in entries:
        size += _least_size(entry)
        if size >= node.bytes or len(found) + 1 >= node.entries:
            return found, False
        found.append(entry)
    return found, True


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


def purge(stream: str, key: StreamKey, aliases: Sequence[str]) -> int:
    """Return how many erased entries may still be in Redis's memory."""
    rows, left = erased_entries().filter(stream=stream, partition=key.partition), 0
    if not rows.exists():
        return 0
    may_go, node = _dispensable(stream, key, aliases), server.node_size(key.broker, key.name)
    for row_id, _, entry_id in paging.each(rows, "id", "entry_id"):
        before, _ = _neighbours(_outward(key, entry_id, backward=True), node)
        after, is_last_node = _neighbours(_outward(key, entry_id, backward=False), node)
        if is_free := all(map(may_go, [*before, *after])):
            key.delete([entry.id for entry in [*before, *after]])
        # A new entry may have joined the last node meanwhile.
        if is_free and not (is_last_node and key.beside(entry_id, 1, backward=False)):
            rows.filter(id=row_id).delete()
        else:
            left += 1
    return left
