"""The processed-events table."""

from collections.abc import Sequence
from typing import NamedTuple

from django.db import connections

from streams_app import clock
from streams_app.consuming.delivery import Delivery
from streams_app.declarations import Group
from streams_app.models import ProcessedEvent
from streams_app.storage import sql


class Applied(NamedTuple):
    data_hash: int
    event_id: str


def write(group: Group, deliveries: Sequence[Delivery], idle: float) -> bool:
    """Return whether every receipt was new. A rival's uncommitted one makes this wait."""
    # One order for all workers, so that overlapping batches cannot deadlock.
    rows = sorted([tuple(delivery.receipt) for delivery in deliveries])
    common = (group.stream.name, group.name, clock.now())
    return sql.insert_processed(connections[group.options.using], rows, common, idle) == len(rows)


def find(group: Group, deliveries: Sequence[Delivery]) -> dict[Delivery, Applied]:
    """What is on record for those of these deliveries whose business ID has been applied."""
    if not deliveries:
        return {}
    rows = ProcessedEvent.objects.using(group.options.using).filter(
        business_hash__in={delivery.receipt.business_hash for delivery in deliveries}
    )
    columns = rows.values_list("business_hash", "scope_hash", "data_hash", "event_id")
    stored = {row[:2]: Applied(*row[2:]) for row in columns}
    return {d: stored[d.receipt[:2]] for d in deliveries if d.receipt[:2] in stored}


def is_duplicate(delivery: Delivery, applied: Applied) -> bool:
    assert delivery.handler is not None
    return delivery.handler.once_per is not None or applied.data_hash == delivery.data_hash


def duplicates(group: Group, deliveries: Sequence[Delivery]) -> set[Delivery]:
    candidates = [d for d in deliveries if d.handler is not None and has_receipt(d)]
    return {d for d, applied in find(group, candidates).items() if is_duplicate(d, applied)}


def has_receipt(delivery: Delivery) -> bool:
    try:
        return bool(delivery.receipt)
    except Exception:
        return False
