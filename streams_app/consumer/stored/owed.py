"""Is this event owed to this group? Recovery, the audit, replays and the timeline all ask here."""

from collections.abc import Sequence
from enum import StrEnum

from streams_app.consumer import dedup
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.stored.transitions import rows_on
from streams_app.consumer.subscription import Start, Subscription
from streams_app.core import clock
from streams_app.core.declarations import Group
from streams_app.core.entries import position_at
from streams_app.db import catalog, skip_marks
from streams_app.db.skip_marks import Skipped
from streams_app.models import StoredEvent

_YEAR_2001, _DAY = 10**15, 86400 * clock.SECOND


class Verdict(StrEnum):
    APPLIED = "applied"
    DUPLICATE = "duplicate"
    SKIPPED = "skipped"
    WAITING = "waiting"
    DEAD = "dead"
    DISCARDED = "discarded"
    OWED = "owed"


_BY_STATE = {
    StoredEvent.State.WAITING.value: Verdict.WAITING,
    StoredEvent.State.DEAD.value: Verdict.DEAD,
    StoredEvent.State.RESOLVED.value: Verdict.APPLIED,
    StoredEvent.State.DISCARDED.value: Verdict.DISCARDED,
}


def start_of(group: Group) -> Start | None:
    """For a group that began with `start="new"`, whatever the code says now."""
    record = catalog.group_record(*group.stored_as).first()
    if record is None or record.registered_at is None or record.starts_after is None:
        return None
    # An entry's ID has only milliseconds.
    return Start(clock.to_instant(record.registered_at) // 1000 * 1000, record.starts_after)


def subscription_of(group: Group) -> Subscription:
    return Subscription(start=start_of(group), skipped=skip_marks.read(group))


def note_skipped(subscription: Subscription, deliveries: Sequence[Delivery]) -> None:
    """Before any later event runs. An ID that is no time may come again on a new event."""
    group, through = deliveries[0].group, dict[int, int]()
    timely = range(position_at(_YEAR_2001), position_at(clock.now() + _DAY))
    for delivery in deliveries:
        if not subscription.has_type(delivery) and (at := delivery.first_position) in timely:
            through[delivery.entry.partition] = max(through.get(delivery.entry.partition, 0), at)
    types = sorted({*group.subscriptions, *subscription.other_types})
    for partition, position in through.items():
        skip_marks.advance(group, Skipped(partition, position, types))


def judge(deliveries: Sequence[Delivery], subscription: Subscription) -> dict[Delivery, Verdict]:
    """What the group's records say of each."""
    if not deliveries:
        return {}
    # A stored event gets its dedup row before it loses its own, so read them in this order.
    rows = rows_on(deliveries[0].group.options.using)
    stored = rows.filter(identity__in=[delivery.identity for delivery in deliveries])
    states = dict(stored.values_list("identity", "state"))
    found = {d: _BY_STATE[states[d.identity]] for d in deliveries if d.identity in states}
    dedup.prepare(rest := [delivery for delivery in deliveries if delivery not in found])
    records = dedup.find(rest)
    for delivery in rest:
        applied = records.get(delivery)
        if applied and applied.event_id == dedup.row_of(delivery).event_id:
            found[delivery] = Verdict.APPLIED
        elif applied and applied.is_repeated_by(delivery):
            found[delivery] = Verdict.DUPLICATE
        else:
            found[delivery] = Verdict.OWED if subscription.wants(delivery) else Verdict.SKIPPED
    return found
