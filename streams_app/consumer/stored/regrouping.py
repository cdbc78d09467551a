"""Move stored events to the queues that today's `keys_per_tenant` and `ordered` put them in."""

from collections.abc import Iterator
from typing import NamedTuple

from django.db.models import Case, When

from streams_app.consumer.delivery import queue_of
from streams_app.consumer.stored import queues
from streams_app.consumer.stored.key_history import place_of
from streams_app.consumer.stored.transitions import amend, rows_on, with_ids
from streams_app.core import chunks, codec
from streams_app.core.declarations import Group
from streams_app.core.entries import to_position
from streams_app.db import catalog, paging
from streams_app.db.transactions import guarded_transaction
from streams_app.errors import GroupInUse
from streams_app.models import StoredEvent
from streams_app.models.fields import TENANT


class _Row(NamedTuple):
    id: int
    old_queue: int
    new_queue: int
    place: int
    position: int


def _rows(group: Group) -> Iterator[_Row]:
    rows = rows_on(group.options.using).filter(stream=group.stream.name, group=group.stored_name)
    rows = rows.exclude(state=StoredEvent.State.DISCARDED).annotate(own_tenant=TENANT)
    names = ("queue", "identity", "key", "own_tenant", "place", "entry_id")
    for _, row_id, queue, identity, key, tenant, place, entry_id in paging.each(rows, "id", *names):
        scoped = codec.scoped_key(group.stream, key, tenant).hex()
        new = queue_of(group, scoped if key and group.options.ordered else identity)
        yield _Row(row_id, queue, new, place, to_position(entry_id))


def _require_no_other_code(group: Group) -> None:
    if others := catalog.workers_queuing_otherwise(group):  # They would look in the wrong queues.
        raise GroupInUse(
            f"Group {group} has changed keys_per_tenant or ordered, so it waits until the workers "
            f"with the earlier code have stopped: {', '.join(others)}."
        )


def regroup(group: Group) -> None:
    """Before anything joins a queue. It can be interrupted, and run by several at once."""
    alias, record = group.options.using, catalog.group_record(*group.stored_as)
    if record.values_list("queued_by", flat=True).first() == group.queued_by:
        return
    _require_no_other_code(group)
    # From here on no worker trusts the queues. One that has just done so has its lease already.
    record.update(queued_by="moving")
    _require_no_other_code(group)
    if moved := {row.id: row.new_queue for row in _rows(group) if row.new_queue != row.old_queue}:
        _assign(alias, _places(group, set(moved.values())), "place")
        _assign(alias, moved, "queue", "active_queue")
        for some in chunks.in_chunks(list(set(moved.values()))):
            queues.promote(alias, some)
    record.update(queued_by=group.queued_by)


def _places(group: Group, new_queues: set[int]) -> dict[int, int]:
    """Queues that merge do so in the order of the stream, and each keeps its own."""
    places, reached = {}, dict[int, int]()
    for row in _rows(group):
        if row.new_queue in new_queues and not row.place:
            reached[row.old_queue] = max(reached.get(row.old_queue, 1), row.position)
            places[row.id] = place_of(reached[row.old_queue])
    return places


def _assign(alias: str, values: dict[int, int], *names: str) -> None:
    """A column that is NULL stays so."""
    for ids in chunks.in_chunks(list(values), 200):
        own = Case(*(When(id=row_id, then=values[row_id]) for row_id in ids))
        with guarded_transaction(alias):
            for name in names:
                amend(with_ids(alias, ids).exclude(**{name: None}), **{name: own})
