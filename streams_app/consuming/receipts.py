"""The processed-events table."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from django.db.backends.base.base import BaseDatabaseWrapper as Connection

from streams_app import clock
from streams_app.consuming.delivery import Delivery, once_per_scope_hash, scope_hash
from streams_app.declarations import Group, Handler, matches
from streams_app.storage import sql


class Applied(NamedTuple):
    data_hash: int
    event_id: str
    type: str
    stream: str
    group: str


def write(
    connection: Connection,
    deliveries: Sequence[Delivery],
    idle: float,
    meanwhile: sql.Meanwhile = None,
) -> bool:
    """Return whether every receipt was new. A rival's uncommitted one makes this wait."""
    # One order for all workers, so that overlapping batches cannot deadlock.
    rows: list[Any] = sorted([delivery.receipt for delivery in deliveries])
    group = deliveries[0].group
    common = (group.stream.name, group.name, clock.now())
    return sql.insert_processed(connection, rows, common, idle, meanwhile)


def find(group: Group, deliveries: Sequence[Delivery]) -> dict[Delivery, Applied]:
    """What is on record for those of these deliveries whose business ID has been applied."""
    if not deliveries:
        return {}
    hashes = {delivery.receipt.business_hash for delivery in deliveries}
    by_hash: dict[int, dict[int, Applied]] = defaultdict(dict)
    for business_hash, scope, *columns in sql.select_processed(group.options.using, list(hashes)):
        by_hash[business_hash][scope] = Applied(*columns)
    found = {}
    for delivery in deliveries:
        receipt = delivery.receipt
        if records := by_hash.get(receipt.business_hash):
            applied = records.get(receipt.scope_hash) or _under_earlier_types(delivery, records)
            if applied:
                found[delivery] = applied
    return found


def _under_earlier_types(delivery: Delivery, records: dict[int, Applied]) -> Applied | None:
    """A `once_per` value that this handler applied before a release changed its first type."""
    group, handler, value = delivery.group, delivery.handler, delivery.receipt.business_id
    if handler is None or handler.once_per is None:
        return None
    scopes = {once_per_scope_hash(group, pattern, value) for pattern in handler.types}
    for scope, applied in records.items():
        if (applied.stream, applied.group) != (group.stream.name, group.name):
            continue
        by_once_per = scope != scope_hash(group, applied.type, value)
        if not by_once_per or scope in _scopes_of_other_handlers(group, handler, value):
            continue
        if scope in scopes or matches(applied.type, handler.types):
            return applied
    return None


def _scopes_of_other_handlers(group: Group, handler: Handler, value: str) -> set[int]:
    others = [h for h in group.handlers if h is not handler and h.once_per is not None]
    return {once_per_scope_hash(group, pattern, value) for h in others for pattern in h.types}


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
