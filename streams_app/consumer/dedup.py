"""The processed-events table: which business IDs a group has applied."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from django.db.backends.base.base import BaseDatabaseWrapper as Connection

from streams_app.consumer.delivery import Delivery
from streams_app.core import codec
from streams_app.core.callbacks import reraise_interruption
from streams_app.core.declarations import Group, Handler, matches
from streams_app.core.hashing import hash64
from streams_app.core.ids import clean_id
from streams_app.core.jsontext import canonical_json, encode_json, parse_json
from streams_app.core.text import first_line, shorten
from streams_app.db import inbox
from streams_app.db.aliases import outbox_aliases
from streams_app.db.clock import session_now
from streams_app.db.dialect import Ahead, DedupRow, Shared
from streams_app.db.dialects import dialect_of
from streams_app.errors import InvalidEvent
from streams_app.models import OutboxEvent, ProcessedEvent


class Applied(NamedTuple):
    """What is on record for a business ID."""

    data_hash: int
    type: str
    stream: str
    group: str
    tenant: str
    version: int
    event_id: str
    """Empty once its row has been compacted."""

    @classmethod
    def of(cls, delivery: Delivery) -> "Applied":
        """What will be on record once it is applied."""
        row, group = row_of(delivery), delivery.group
        return cls(row.data_hash, row.type, *group.stored_as, row.tenant, row.version, row.event_id)

    def is_repeated_by(self, delivery: Delivery) -> bool:
        """True for a duplicate, and False for a conflict."""
        assert delivery.handler is not None
        return delivery.handler.once_per is not None or self.data_hash == delivery.data_hash


def _scope(group: Group, event_type: str, business_id: str) -> int:
    return hash64(f"{group.stream.name}\0{group.stored_name}\0{event_type}\0{business_id}")


def _once_per_scope(group: Group, pattern: str, value: str, tenant: str) -> int:
    return _scope(group, f"\0{pattern}", f"{value}\0{tenant}" if tenant else value)


def _once_per_value(delivery: Delivery, handler: Handler) -> str:
    assert handler.once_per is not None
    name, value = f"The once_per field {handler.once_per!r}", delivery.select(handler.once_per)
    name = "The result of once_per" if callable(handler.once_per) else name
    if value is None:
        raise InvalidEvent(f"{name} is missing.")
    if isinstance(value, tuple | list):
        value = encode_json([clean_id(part, name) for part in value])
    return clean_id(value, name)


def row_of(delivery: Delivery) -> DedupRow:
    """The row that applying it writes. Raises if the handler's `once_per` has no value for it."""
    if delivery.dedup_row is not None:
        return delivery.dedup_row
    message, handler = delivery.message, delivery.handler
    assert message is not None and handler is not None
    if handler.once_per is None:
        value, generated = message.business_id, message.business_id_is_generated
        scope = _scope(delivery.group, message.type, value + delivery.namespace)
    else:
        value, generated = _once_per_value(delivery, handler), False
        pattern = delivery.group.once_per_scope(handler)
        scope = _once_per_scope(delivery.group, pattern, value, message.tenant)
    business_hash = hash64(value)
    key_hash = business_hash if value == message.key else hash64(message.key)
    hashes = (business_hash, scope, delivery.data_hash)
    names = (message.type, value, message.id)
    error = (
        shorten(first_line(stored.error), 200) if (stored := delivery.row) and stored.cause else ""
    )
    rest = (delivery.attempt, key_hash, message.tenant, delivery.version, error)
    delivery.dedup_row = row = DedupRow._make((*hashes, generated, *names, *rest))
    return row


def prepare(deliveries: Iterable[Delivery]) -> None:
    """Give each its `dedup_row`, if it can have one. The executor reports those that cannot."""
    for delivery in deliveries:
        handler = delivery.handler
        # A `once_per` function may be what killed the last worker.
        is_suspect = delivery.redelivered and handler and callable(handler.once_per)
        if handler and not is_suspect and not delivery.is_unread:
            try:
                row_of(delivery)
            except BaseException as error:
                reraise_interruption(error)


def insert(connection: Connection, deliveries: Sequence[Delivery], timeout: float) -> bool:
    """Return whether every row was new. A rival's uncommitted one makes this wait."""
    # One order for all workers, so that overlapping batches cannot deadlock.
    rows = sorted(map(row_of, deliveries))
    return dialect_of(connection).insert_dedup(connection, rows, _shared(deliveries[0]), timeout)


def _shared(delivery: Delivery) -> Shared:
    return (*delivery.group.stored_as, session_now(delivery.group.options.using))


def note_end(run: Sequence[Delivery]) -> None:
    """Its dedup rows were written before its handler started."""
    alias, rows = run[0].group.options.using, list(map(row_of, run))
    own = ProcessedEvent.objects.using(alias).filter(
        business_hash__in=[row.business_hash for row in rows],
        scope_hash__in=[row.scope_hash for row in rows],
    )
    own.update(processed_at=session_now(alias))


def is_written(run: Sequence[Delivery]) -> bool:
    """Whether the transaction still has what `insert` wrote."""
    return inbox.has_dedup_row(run[0].group.options.using, row_of(run[0]))


def can_go_ahead(run: Sequence[Delivery]) -> bool:
    """Whether its one dedup row may be written with the commit before it."""
    handler = run[0].handler
    is_plain = handler is not None and handler.atomic and not (handler.rate or handler.on_start)
    return len(run) == 1 and is_plain


def ahead(delivery: Delivery) -> Ahead:
    assert delivery.handler is not None
    return Ahead(row_of(delivery), _shared(delivery), delivery.handler.timeout)


def may_be_filed_otherwise(delivery: Delivery) -> bool:
    """If so, the unique index cannot be the only judge."""
    may_be_compacted = delivery.dedup_row is None or not delivery.dedup_row.generated_id
    return may_be_compacted or delivery.had_no_namespace


def needs_look(delivery: Delivery) -> bool:
    """Whether to `find` it before its handler runs."""
    is_atomic = delivery.handler is None or delivery.handler.atomic
    return not is_atomic or may_be_filed_otherwise(delivery)


def must_look(delivery: Delivery) -> bool:
    """Whether that is still to be done."""
    return not delivery.dedup_checked and needs_look(delivery)


def find(deliveries: Sequence[Delivery]) -> dict[Delivery, Applied]:
    """What is on record for those of these prepared deliveries whose business ID was applied."""
    rows = {delivery: delivery.dedup_row for delivery in deliveries if delivery.dedup_row}
    if not rows:
        return {}
    alias, hashes = deliveries[0].group.options.using, {row.business_hash for row in rows.values()}
    # In this order, so that a row is not missed while it moves. And the older record counts.
    whole = inbox.select_processed(alias, hashes, compacted=False)
    hashes = {row.business_hash for row in rows.values() if not row.generated_id}
    compacted = inbox.select_processed(alias, hashes, compacted=True)
    by_hash: dict[int, dict[int, Applied]] = defaultdict(dict)
    for business_hash, scope, *columns in [*whole, *compacted]:
        by_hash[business_hash][scope] = Applied(*columns)
    found = {}
    for delivery, row in rows.items():
        records = by_hash.get(row.business_hash)
        if not records:
            continue
        applied = records.get(row.scope_hash) or _under_earlier_types(delivery, records)
        if applied and _differs_only_in_form(delivery, applied):
            applied = applied._replace(data_hash=delivery.data_hash)
        if applied := applied or _without_namespace(delivery, records):
            found[delivery] = applied
    return found


def _differs_only_in_form(delivery: Delivery, applied: Applied) -> bool:
    """A hash cannot be upgraded, so a typed event is compared with the applied one's outbox row."""
    declared, message = delivery.event_type, delivery.message
    if not declared or not message or applied.is_repeated_by(delivery):
        return False
    if applied.version > declared.version:
        return False
    if applied.event_id == message.id and message.context.version < declared.version:
        return True  # The same event. Its upgrade need not give the same data each time.
    same = {"business_hash": hash64(message.business_id), "event_id": applied.event_id}
    for alias in outbox_aliases(skip_on=(AssertionError,)):
        for row in OutboxEvent.objects.using(alias).filter(**same)[:1]:
            first = row.to_message()
            try:
                data = declared.upgraded(json.loads(first.data), first.context.version)
                return bool(declared.receive(data) == declared.receive(delivery.plain_data()))
            except InvalidEvent:
                return False
    # With nothing to compare, a change of version is no evidence of a conflict.
    return applied.version < declared.version


def _without_namespace(delivery: Delivery, records: dict[int, Applied]) -> Applied | None:
    """The same ID with the same data, as release 0.1.0 read and filed it."""
    if not delivery.had_no_namespace:
        return None
    row, as_read = row_of(delivery), None
    with suppress(InvalidEvent):
        text = codec.by_name(delivery.entry.fields).get(b"data", b"{}").decode(errors="replace")
        as_read = hash64(canonical_json(parse_json(text, "data")))
    assert delivery.handler is not None
    group, value = delivery.group, row.business_id
    once_per = _once_per_scope(group, group.once_per_scope(delivery.handler), value, "")
    applied = records.get(_scope(group, row.type, value)) or records.get(once_per)
    if applied and (applied.event_id, applied.data_hash) == (row.event_id, as_read):
        return applied._replace(data_hash=delivery.data_hash)
    return None


def duplicates(deliveries: Sequence[Delivery]) -> list[Delivery]:
    return [d for d, applied in find(deliveries).items() if applied.is_repeated_by(d)]


def _under_earlier_types(delivery: Delivery, records: dict[int, Applied]) -> Applied | None:
    """A `once_per` value that this handler applied under another scope than today's.

    The catalog keeps a scope fixed, but handlers can merge or split, and release 0.1.0 used the
    first type.
    """
    group, handler, value = delivery.group, delivery.handler, row_of(delivery).business_id
    if handler is None or handler.once_per is None:
        return None
    others = [h for h in group.handlers if h is not handler and h.once_per is not None]
    names = [name for other in others for name in (*other.types, group.once_per_scope(other))]
    theirs = {_once_per_scope(group, name, value, delivery.tenant) for name in names}
    ours = {_once_per_scope(group, pattern, value, delivery.tenant) for pattern in handler.types}
    for scope, applied in records.items():
        same_group = (applied.stream, applied.group, applied.tenant) == (
            *group.stored_as,
            delivery.tenant,
        )
        by_once_per = scope != _scope(group, applied.type, value + delivery.namespace)
        listed = scope in ours or matches(applied.type, handler.types)
        same_type = applied.type == row_of(delivery).type
        if same_group and by_once_per and (same_type or (scope not in theirs and listed)):
            return applied
    return None
