"""Give a group a time range again, from the outbox."""

from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime

from streams_app.broker import Broker
from streams_app.consumer.stored import regrouping
from streams_app.consumer.stored.key_history import Sent
from streams_app.consumer.stored.requeue import QUEUED, Request, requeue
from streams_app.core.declarations import Group
from streams_app.db import paging
from streams_app.db.aliases import outbox_aliases
from streams_app.models import OutboxEvent
from streams_app.operations.actions import Action
from streams_app.operations.groups import stream_keys
from streams_app.outbox.cursor import sent_rows


def _passed_by(broker: Broker, group: Group) -> Iterator[tuple[int, int]]:
    """What the group has yet to read will come in its turn; queuing it now would break order."""
    for key in stream_keys(broker, group.stream.name):
        state = key.inspect()
        at = state.groups.get(group.stored_name)
        trimmed = state.head - 1 if state.first_id else 2**62
        yield key.partition, max(at.acknowledged if at else 0, trimmed)


def _range(broker: Broker, group: Group, since: datetime, until: datetime | None) -> list[Sent]:
    passed, found = list(_passed_by(broker, group)), list[Sent]()
    for alias in outbox_aliases():
        for partition, through in passed:
            rows = sent_rows(alias, group.stream.name, partition).filter(position__lte=through)
            for page in paging.pages(rows, "position", "time", size=500):
                ids = [row_id for _, row_id, time in page if since <= time <= (until or time)]
                found += Sent.all_of(group, OutboxEvent.objects.using(alias).filter(id__in=ids))
    return found


def replay_range(
    broker: Broker,
    group: Group,
    since: datetime,
    request: Request,
    actor: str,
    progress: Callable[[int], object],
) -> Counter[str]:
    """Return the counts of `requeue`."""
    until, counts, action = request.until, Counter[str](), None
    if not request.dry_run:
        name = "reapply range" if request.reapply else "replay range"
        detail = (
            f"group {group} from {since.isoformat()} to {until.isoformat() if until else 'now'}"
        )
        action = Action(actor, f"{name} out of order" if request.out_of_order else name, detail)
        regrouping.regroup(group)
    for part in requeue(group, _range(broker, group, since, until), request):
        counts += part
        if action and part[QUEUED]:
            action.add(part[QUEUED])
        progress(counts[QUEUED])
    return counts
