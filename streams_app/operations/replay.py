"""Give a group a time range again, from the outbox."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime

from streams_app.broker import Broker
from streams_app.consumer import dedup, key_queue
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.outboxes import delivery_of
from streams_app.consumer.plan import Subscription
from streams_app.consumer.restore import load_rows
from streams_app.core.declarations import Group
from streams_app.db import paging
from streams_app.db.aliases import outbox_aliases
from streams_app.db.transactions import guarded_transaction
from streams_app.models import FailedEvent
from streams_app.operations.actions import Action
from streams_app.operations.groups import stream_keys
from streams_app.operations.selection import Rows
from streams_app.outbox.cursor import sent_rows

State = FailedEvent.State


@dataclass
class ReplayCounts:
    queued: int = 0
    already_handled: int = 0
    not_subscribed: int = 0


def _passed_by(broker: Broker, group: Group) -> Iterator[tuple[int, int]]:
    """What the group has yet to read will come in its turn; queuing it now would break order."""
    for key in stream_keys(broker, group.stream.name):
        state = key.inspect()
        at = state.groups.get(group.stored_name)
        trimmed = state.head - 1 if state.first_id else 2**62
        yield key.partition, max(at.acknowledged if at else 0, trimmed)


def _range(
    broker: Broker, group: Group, since: datetime, until: datetime | None
) -> Iterator[list[Delivery]]:
    passed = list(_passed_by(broker, group))
    for alias in outbox_aliases():
        found = []
        for partition, through in passed:
            rows = sent_rows(alias, group.stream.name, partition).filter(position__lte=through)
            for _, row_id, first, time in paging.each(rows, "position", "first_position", "time"):
                if since <= time <= (until or time):
                    found.append((first, row_id))
        for chunk in load_rows(alias, [row_id for _, row_id in sorted(found)]):
            yield [delivery_of(group, row, row.partition, row.position) for row in chunk]


def replay_range(
    broker: Broker,
    group: Group,
    since: datetime,
    until: datetime | None,
    actor: str,
    *,
    reapply: bool,
    dry_run: bool,
    progress: Callable[[int], object],
) -> ReplayCounts:
    detail = f"group {group} from {since.isoformat()} to {until.isoformat() if until else 'now'}"
    action = (
        None if dry_run else Action(actor, "reapply range" if reapply else "replay range", detail)
    )
    counts = ReplayCounts()
    for deliveries in _range(broker, group, since, until):
        wanted = [
            delivery
            for delivery in deliveries
            if delivery.handler and Subscription().wants(delivery)
        ]
        counts.not_subscribed += len(deliveries) - len(wanted)
        if not wanted:
            continue
        dedup.prepare(wanted)
        applied = dedup.find(wanted)
        # Only the event that was applied is applied again, never its duplicates.
        again = {
            d for d in applied if reapply and d.message and applied[d].event_id == d.message.id
        }
        stored, _occupied = key_queue.find(wanted)
        rows = key_queue.rows_on(group.options.using)
        resolved = rows.filter(identity__in=[d.identity for d in again], state=State.RESOLVED)
        stored -= set(resolved.values_list("identity", flat=True))
        todo = [d for d in wanted if d.identity not in stored and (d in again or d not in applied)]
        counts.queued += len(todo)
        counts.already_handled += len(wanted) - len(todo)
        if action is not None and todo:
            _queue(todo, again, resolved)
            action.add(len(todo))
        progress(counts.queued)
    return counts


def _queue(todo: list[Delivery], again: set[Delivery], resolved: Rows) -> None:
    """A resolved dead letter makes way for a new row, which goes in order with the others."""
    with guarded_transaction(resolved.db):
        resolved._raw_delete(resolved.db)  # type: ignore[attr-defined]
        key_queue.append(todo, lambda delivery: {"apply_anyway": delivery in again})
