"""Write events into the outbox, in the caller's transaction."""

from collections.abc import Container, Sequence
from contextvars import ContextVar
from operator import itemgetter
from typing import Any

from django.db import connections, router, transaction
from django.db.models import QuerySet
from django.db.transaction import TransactionManagementError

from streams_app.conf import get_settings
from streams_app.core import chunks, clock, context, headers, middleware
from streams_app.core.declarations import StreamOptions
from streams_app.core.hashing import hash64
from streams_app.core.ids import clean_id, new_event_id
from streams_app.core.jsontext import encode_json
from streams_app.core.message import MAX_DATA, NO_CONTEXT, Message, Stored
from streams_app.db import aliases
from streams_app.db.clock import database_now
from streams_app.db.outbox import insert_outbox
from streams_app.db.statements import BYTES_PER_STATEMENT, ROWS_PER_STATEMENT
from streams_app.db.transactions import take_write_lock
from streams_app.errors import InvalidEvent
from streams_app.models import OutboxEvent
from streams_app.models.fields import TENANT
from streams_app.outbox.notify import wake_relay_on_commit

State = OutboxEvent.State
_UNSENT, _SCHEDULED = State.UNSENT.value, State.SCHEDULED.value
_TEXTS = itemgetter(*map(Stored._fields.index, ["data", "previous", "attributes"]))

handler_alias: ContextVar[str | None] = ContextVar("streams_app_handler_alias", default=None)
"""Set while a handler runs, so that what it publishes joins its transaction."""


def _has_transaction(connection: Any) -> bool:
    if connection.in_atomic_block:
        # Those of a TestCase are on every alias, and production has none of them.
        return not all(block._from_testcase for block in connection.atomic_blocks)
    return connection.connection is not None and not connection.autocommit


def _open_aliases() -> list[str]:
    return [c.alias for c in connections.all(initialized_only=True) if _has_transaction(c)]


def _ambiguous(reason: str) -> TransactionManagementError:
    return TransactionManagementError(
        f"{reason}, so a rollback would not undo this. Pass using= to choose the database."
    )


def choose_alias(using: str | None) -> str:
    """Without `using`, never outside the transaction that is open."""
    if using:
        return using
    usual = handler_alias.get() or router.db_for_write(OutboxEvent)
    if len(connections.settings) == 1:
        return usual
    found = _open_aliases()
    if not found or usual in found:
        return usual
    if len(found) > 1:
        raise _ambiguous(f"Transactions are open on {' and '.join(map(repr, found))}")
    if not aliases.is_known_outbox(found[0]):
        raise _ambiguous(f"The open transaction is on {found[0]!r}, which has no outbox table")
    return found[0]


def new_message(
    event_type: object,
    data: Any,
    business_id: object = None,
    key: object = None,
    *,
    previous: Any = None,
    generate_from_key: bool = False,
) -> Message:
    event_id = new_event_id(now := clock.now())
    if not isinstance(event_type, str):
        raise InvalidEvent(f"type must be a string, not {type(event_type).__name__}.")
    fact = event_id if business_id is None else clean_id(business_id, "business_id")
    entity = fact if key is None else clean_id(key, "key")
    data_text = encode_json(data)
    previous_text = "" if previous is None else encode_json(previous)
    size = len(data_text) + len(previous_text)
    if size > MAX_DATA:
        raise InvalidEvent(
            f"The event's data is {size:,} bytes as JSON; the limit is 1 MiB. "
            "Store it elsewhere and publish a reference."
        )
    return Message(
        event_id,
        clean_id(event_type, "type"),
        entity,
        f"{entity}:{event_id}" if generate_from_key else fact,
        now,
        data_text,
        previous_text,
        get_settings().source,
    )


def _context_columns(message: Message) -> tuple[Any, ...]:
    chain = message.context.correlation_id
    return (*message.stored()[7:], message.tenant, hash64(chain) if chain else None)


_NO_CONTEXT_COLUMNS = _context_columns(Message("", "", "", "", 0, ""))


def _payload_size(row: tuple[Any, ...]) -> int:
    data, previous, attributes = _TEXTS(row)
    return len(data) + len(previous) + len(attributes)


def _versioned(stream: StreamOptions, message: Message) -> Message:
    declared = stream.event_types.get(message.type)
    if declared is None or declared.version == 1:
        return message
    return message._replace(context=message.context._replace(version=declared.version))


def insert(
    alias: str,
    stream: StreamOptions,
    messages: Sequence[Message],
    scheduled: Container[str] = (),
    *,
    is_last: bool = False,
) -> Sequence[Message]:
    """Publish through the middleware, and return the messages with the context that they got.

    `scheduled` holds the IDs of those that must wait until their `time`. `is_last` says that
    the transaction will commit straight after.
    """
    if not messages:
        return messages
    if stream.event_types:
        messages = [_versioned(stream, message) for message in messages]
    publication = middleware.Publication(stream.name, messages)

    def write() -> None:
        publication.messages = context.stamped(messages, publication.trace)
        store(alias, stream, publication.messages, scheduled, is_last=is_last)

    middleware.call(middleware.installed().publish, publication, write)
    return publication.messages


def store(
    alias: str,
    stream: StreamOptions,
    messages: Sequence[Message],
    scheduled: Container[str] = (),
    *,
    is_last: bool = False,
) -> None:
    name, partitions, rows = stream.name, stream.partitions, []
    for message in messages:
        key, business_id = message.key, message.business_id
        key_hash = hash64(key)
        business_hash = key_hash if business_id == key else hash64(business_id)
        own = _NO_CONTEXT_COLUMNS if message.context is NO_CONTEXT else _context_columns(message)
        place = (_SCHEDULED, 0, message.time) if message.id in scheduled else (_UNSENT, 0, 0)
        rows.append(message[:7] + own + (name, partitions, key_hash, business_hash) + place)
    connection = connections[alias]
    if len(rows) > 1:
        limits = {"most_items": ROWS_PER_STATEMENT, "most_bytes": BYTES_PER_STATEMENT}
        statements = list(chunks.bounded(rows, _payload_size, **limits))
    else:
        statements = [rows]
    if len(statements) > 1:
        with transaction.atomic(using=alias, savepoint=False):
            for statement in statements:
                insert_outbox(connection, statement)
    else:
        # The change must not commit without its event, even if the caller swallows an error.
        with transaction.mark_for_rollback_on_error(using=alias):
            insert_outbox(connection, rows, is_last=is_last)
    wake_relay_on_commit(connection, stream.name)


def withdraw(rows: "Any") -> list[int]:
    """Cancel those of these outbox rows that are not yet due, and return their IDs."""
    alias = rows.db
    with transaction.atomic(using=alias, savepoint=False):
        take_write_lock(connections[alias])
        scheduled = rows.filter(state=State.SCHEDULED).order_by("id")
        locked = list(scheduled.select_for_update().values_list("id", "position"))
        # The clock is read under the lock. The relay skips locked rows, so a row that it is
        # sending was due before this moment.
        now = database_now(alias) if locked else 0
        ids = [row_id for row_id, due in locked if due > now]
        for start in range(0, len(ids), ROWS_PER_STATEMENT):
            chunk = OutboxEvent.objects.using(alias).filter(
                id__in=ids[start : start + ROWS_PER_STATEMENT]
            )
            chunk.update(state=State.CANCELLED, position=now)
    return ids


def _delayed(alias: str, wanted: tuple[str, str, str, str]) -> "QuerySet[OutboxEvent]":
    """`wanted` is a business ID, stream, type and tenant."""
    outbox = OutboxEvent.objects.using(alias)
    # Filtering on the hash alone keeps every database on its index, and the match exact.
    same_id = outbox.filter(business_hash=hash64(wanted[0]))
    rows = same_id.values_list("id", "state", "business_id", "stream", "type", TENANT)
    return outbox.filter(id__in=[row[0] for row in rows if row[1:] == (_SCHEDULED, *wanted)])


def cancel(using: str | None, stream: str, event_type: str, business_id: object) -> bool:
    """Without `using`, look in every outbox: `publish` may have joined any transaction."""
    tenant, alias = context.current().headers.get(headers.TENANT, ""), choose_alias(using)
    wanted = (clean_id(business_id, "business_id"), stream, event_type, tenant)
    with transaction.atomic(using=alias, savepoint=False):
        take_write_lock(connections[alias])
        if withdraw(_delayed(alias, wanted)):
            return True
    searched = not using and len(connections.settings) > 1
    for other in aliases.outbox_aliases(skip_on=(AssertionError,)) if searched else ():
        if other != alias and (rows := _delayed(other, wanted)).exists():
            if (found := _open_aliases()) and other not in found:
                raise _ambiguous(f"The event is on {other!r}, where no transaction is open")
            return bool(withdraw(rows))
    return False
