"""Move stored events to the queues that today's `keys_per_tenant` and `ordered` put them in."""

from django.db.models import Case, When

from streams_app.consumer.delivery import queue_of
from streams_app.consumer.stored import queues
from streams_app.consumer.stored.transitions import amend, rows_on, with_ids
from streams_app.core import codec
from streams_app.core.declarations import Group
from streams_app.db import catalog, paging
from streams_app.db.transactions import guarded_transaction
from streams_app.models import StoredEvent
from streams_app.models.fields import TENANT


def regroup(group: Group) -> None:
    """Before anything joins a queue. Rows keep their IDs, and so their order when queues merge."""
    record = catalog.group_record(*group.stored_as)
    if record.filter(queued_by=group.queued_by).exists():
        return
    alias, (stream, name) = group.options.using, group.stored_as
    rows = rows_on(alias).filter(stream=stream, group=name).annotate(own_tenant=TENANT)
    rows = rows.exclude(state=StoredEvent.State.DISCARDED)
    for page in paging.pages(rows, "id", "queue", "identity", "key", "own_tenant", size=200):
        moved = {}
        for _, row_id, queue, identity, key, tenant in page:
            scoped = codec.scoped_key(group.stream, key, tenant).hex()
            new = queue_of(group, scoped if key and group.options.ordered else identity)
            if new != queue:
                moved[row_id] = new
        if moved:
            _move(alias, moved)
    record.update(queued_by=group.queued_by)


def _move(alias: str, moved: dict[int, int]) -> None:
    new = Case(*(When(id=row_id, then=queue) for row_id, queue in moved.items()))
    with guarded_transaction(alias):
        amend(with_ids(alias, moved), queue=new)
        amend(with_ids(alias, moved).exclude(active_queue=None), active_queue=new)
    queues.promote(alias, moved.values())
