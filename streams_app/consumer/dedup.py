"""The processed-events table: which business IDs a group has applied."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from django.db.backends.base.base import BaseDatabaseWrapper as Connection

from streams_app.consumer.delivery import Delivery
from streams_app.core import clock, codec
from streams_app.core.declarations import Group, Handler, matches
from streams_app.core.hashing import hash64
from streams_app.db import inbox
from streams_app.db.dialect import DedupRow
from streams_app.db.dialects import dialect_of
from streams_app.errors import InvalidEvent


class Applied(NamedTuple):
    """What is on record for a business ID."""

    data_hash: int
    event_id: str
    type: str
    stream: str
    group: str

    @classmethod
    def of(cls, delivery: Delivery) -> "Applied":
        """What will be on record once it is applied."""
        row, group = row_of(delivery), delivery.group
        return cls(row.data_hash, row.event_id, row.type, *group.stored_as)

    def is_repeated_by(self, delivery: Delivery) -> bool:
        """True for a duplicate, and False for a conflict."""
        assert delivery.handler is not None
        return delivery.handler.once_per is not None or self.data_hash == delivery.data_hash


def _scope(group: Group, event_type: str, business_id: str) -> int:
    return hash64(f"{group.stream.name}\0{group.stored_name}\0{event_type}\0{business_id}")


def _once_per_scope(group: Group, pattern: str, value: str) -> int:
    return _scope(group, f"\0{pattern}", value)


def _once_per_value(delivery: Delivery, handler: Handler) -> str:
    value: Any
    if callable(handler.once_per):
        name, value = "The result of once_per", handler.once_per(delivery.event())
    else:
        name, data = f"The once_per field {handler.once_per!r}", delivery.peek().data
        value = data.get(handler.once_per) if isinstance(data, dict) else None
    if value is None:
        raise InvalidEvent(f"{name} is missing.")
    if isinstance(value, tuple | list):
        value = codec.encode_json([codec.clean_id(part, name) for part in value])
    return codec.clean_id(value, name)


def row_of(delivery: Delivery) -> DedupRow:
    """The row that applying it writes. Raises if the handler's `once_per` has no value for it."""
    if delivery.dedup_row is not None:
        return delivery.dedup_row
    message, handler = delivery.message, delivery.handler
    assert message is not None and handler is not None
    if handler.once_per is None:
        value, generated = message.business_id, message.business_id_is_generated
        scope = _scope(delivery.group, message.type, value)
    else:
        value, generated = _once_per_value(delivery, handler), False
        scope = _once_per_scope(delivery.group, delivery.group.once_per_scope(handler), value)
    business_hash = hash64(value)
    key_hash = business_hash if value == message.key else hash64(message.key)
    hashes = (business_hash, scope, delivery.data_hash)
    delivery.dedup_row = row = DedupRow(
        *hashes, generated, message.type, value, message.id, delivery.attempt, key_hash
    )
    return row


def prepare(deliveries: Iterable[Delivery]) -> None:
    """Give each its `dedup_row`, if it can have one. The executor reports those that cannot."""
    for delivery in deliveries:
        handler = delivery.handler
        # A `once_per` function may be what killed the last worker.
        if handler and not (delivery.redelivered and callable(handler.once_per)):
            try:
                row_of(delivery)
            except Exception:
                continue


def insert(connection: Connection, deliveries: Sequence[Delivery], timeout: float) -> bool:
    """Return whether every row was new. A rival's uncommitted one makes this wait."""
    # One order for all workers, so that overlapping batches cannot deadlock.
    rows = sorted(map(row_of, deliveries))
    group = deliveries[0].group
    shared = (*group.stored_as, clock.now())
    return dialect_of(connection).insert_dedup(connection, rows, shared, timeout)


def find(deliveries: Sequence[Delivery]) -> dict[Delivery, Applied]:
    """What is on record for those of these prepared deliveries whose business ID was applied."""
    rows = {delivery: delivery.dedup_row for delivery in deliveries if delivery.dedup_row}
    if not rows:
        return {}
    alias, hashes = deliveries[0].group.options.using, {row.business_hash for row in rows.values()}
    by_hash: dict[int, dict[int, Applied]] = defaultdict(dict)
    for business_hash, scope, *columns in inbox.select_processed(alias, hashes):
        by_hash[business_hash][scope] = Applied(*columns)
    found = {}
    for delivery, row in rows.items():
        records = by_hash.get(row.business_hash)
        if records and (
            applied := records.get(row.scope_hash) or _under_earlier_types(delivery, records)
        ):
            found[delivery] = applied
    return found


def duplicates(deliveries: Sequence[Delivery]) -> list[Delivery]:
    return [d for d, applied in find(deliveries).items() if applied.is_repeated_by(d)]


def _under_earlier_types(delivery: Delivery, records: dict[int, Applied]) -> Applied | None:
    """A `once_per` value that this handler applied under another scope than today's.

    The catalog keeps a scope fixed, but handlers can merge, and release 0.1.0 used the first type.
    """
    group, handler, value = delivery.group, delivery.handler, row_of(delivery).business_id
    if handler is None or handler.once_per is None:
        return None
    others = [h for h in group.handlers if h is not handler and h.once_per is not None]
    names = [name for other in others for name in (*other.types, group.once_per_scope(other))]
    theirs = {_once_per_scope(group, name, value) for name in names}
    ours = {_once_per_scope(group, pattern, value) for pattern in handler.types}
    for scope, applied in records.items():
        same_group = (applied.stream, applied.group) == group.stored_as
        by_once_per = scope != _scope(group, applied.type, value)
        listed = scope in ours or matches(applied.type, handler.types)
        same_event = applied.event_id == row_of(delivery).event_id
        if same_group and by_once_per and (same_event or (scope not in theirs and listed)):
            return applied
    return None
