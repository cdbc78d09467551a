"""Give a group a time range again, from the outbox."""

from collections import Counter
from collections.abc import Callable
from datetime import datetime

from streams_app.audit.ledger import ledgers
from streams_app.broker import Broker
from streams_app.consumer.stored import regrouping
from streams_app.consumer.stored.key_history import Sent
from streams_app.consumer.stored.requeue import QUEUED, Request, requeue
from streams_app.core.declarations import Group
from streams_app.db import paging
from streams_app.db.aliases import outbox_aliases
from streams_app.models import OutboxEvent
from streams_app.operations.actions import Action


def _range(broker: Broker, group: Group, since: datetime, until: datetime | None) -> list[Sent]:
    found: list[Sent] = []
    for ledger in ledgers(broker, group, outbox_aliases()):
        passed, outbox = ledger.passed(), OutboxEvent.objects.using(ledger.alias)
        for page in paging.pages(ledger.rows, "position", "time", size=500):
            at = {row_id: at for at, row_id, time in page if since <= time <= (until or time)}
            events = Sent.all_of(group, outbox.filter(id__in=at))
            found += [sent._replace(is_on_its_way=at[sent.id] > passed) for sent in events]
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
