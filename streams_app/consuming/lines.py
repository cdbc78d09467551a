"""The `FailedEvent` table: events that wait in line for their key, and dead letters."""

import json
from collections.abc import Container, Iterable, Sequence
from typing import Any

from django.db import IntegrityError, connections
from django.db.models import Exists, F, OuterRef, QuerySet

from streams_app import clock, codec
from streams_app.consuming.delivery import Delivery
from streams_app.consuming.failure import Failure
from streams_app.entries import Fields
from streams_app.hashing import hash64
from streams_app.models import FailedEvent
from streams_app.storage import sql
from streams_app.storage.sql import DatabaseNow, guarded_transaction
from streams_app.text import printable, shorten

State, Run = FailedEvent.State, FailedEvent.Run
UNCLAIMED = {"owner": "", "run": Run.NONE}
HISTORY_KEPT = 20
# Escaping can make an entry six times as long, and MySQL refuses packets over 16 MB by default.
_MOST_RAW_BYTES = {"mysql": 2 * 1024 * 1024}
_MOST_RAW_BYTES_ELSEWHERE = 64 * 1024 * 1024
_BYTES_PER_STATEMENT = 2 * 1024 * 1024


class Superseded(Exception):
    """Another worker, or an operator, has taken charge of the event."""


def rows_on(alias: str) -> QuerySet[FailedEvent]:
    return FailedEvent.objects.using(alias)


def _cut_to_fit(fields: Fields, alias: str) -> Fields:
    room = _MOST_RAW_BYTES.get(connections[alias].vendor, _MOST_RAW_BYTES_ELSEWHERE)
    kept = []
    for name, value in zip(fields[::2], fields[1::2], strict=True):
        kept += [name[:room], value[: max(room - len(name), 0)]]
        room -= len(name) + len(value) + 3
        if room <= 0:
            return [*kept, b"streams_app_cut_from_bytes", b"%d" % sum(map(len, fields))]
    return kept


def describing_columns(delivery: Delivery) -> dict[str, Any]:
    if message := delivery.message:
        event_id, event_type, key, business_id = message[:4]
    else:
        event_id = event_type = business_id = ""
        key = shorten(printable(delivery.order_key[:1024].decode(errors="backslashreplace")), 255)
    return {
        "event_id": event_id,
        "type": event_type,
        "key": key,
        "business_id": business_id,
        "key_hash": hash64(key),
        "business_hash": hash64(business_id),
    }


def new_row(delivery: Delivery, **values: Any) -> FailedEvent:
    group, entry, now = delivery.group, delivery.entry, clock.now()
    columns = {
        "identity": delivery.identity,
        "stream": group.stream.name,
        "group": group.name,
        "partition": entry.partition,
        "entry_id": entry.id,
        "fields": codec.dump_fields(_cut_to_fit(entry.fields, group.options.using)),
        "created_at": now,
        "updated_at": now,
        "state": State.WAITING,
        "home_line": delivery.line,
        "line": delivery.line,
    }
    return FailedEvent(**columns | describing_columns(delivery) | values)


def with_history(row: FailedEvent | None, attempt: int | None, text: str, by: str) -> str:
    note = {"time": codec.wire_time(clock.now()), "attempt": attempt, "by": by}
    history = [*(row.attempt_history() if row else []), {**note, "text": shorten(text, 300)}]
    return json.dumps(history[-HISTORY_KEPT:])


def failure_columns(delivery: Delivery, failure: Failure, worker: str) -> dict[str, Any]:
    return {
        "attempts": delivery.attempt,
        "cause": failure.cause,
        "error": failure.message,
        "traceback": failure.traceback,
        "history": with_history(delivery.row, delivery.attempt, failure.summary, worker),
    }


def unchanged(row: FailedEvent) -> QuerySet[FailedEvent]:
    assert row._state.db is not None
    return rows_on(row._state.db).filter(id=row.id, version=row.version)


def update(row: FailedEvent, *conditions: Any, **values: Any) -> None:
    """Change a row unless someone else has since it was read."""
    rows = unchanged(row).filter(*conditions)
    if not rows.update(version=F("version") + 1, updated_at=clock.now(), **values):
        raise Superseded


def store(delivery: Delivery, **values: Any) -> None:
    """Write the delivery's one row. Call this inside a transaction."""
    if delivery.row is not None:
        update(delivery.row, **UNCLAIMED | values)
        return
    try:
        new_row(delivery, **values).save(using=delivery.group.options.using, force_insert=True)
    except IntegrityError as error:
        raise Superseded from error


def finish(row: FailedEvent) -> None:
    """A former dead letter stays as a tombstone, so that a resend cannot bring it back."""
    if row.first_dead_at:
        update(row, state=State.RESOLVED, line=None, due_at=None, **UNCLAIMED)
    elif not unchanged(row)._raw_delete(row._state.db):  # type: ignore[attr-defined]
        raise Superseded


def enqueue(
    deliveries: Sequence[Delivery], occupied: set[int], apply_anyway: Container[Delivery] = ()
) -> None:
    """Put events at the end of their lines, in order, and add those lines to `occupied`."""
    if not deliveries:
        return
    alias = deliveries[0].group.options.using
    joined = {delivery.line for delivery in deliveries} & occupied
    rows = []
    for delivery in deliveries:
        due_at = None if delivery.line in occupied else DatabaseNow()
        flags = {"crashes": int(delivery.redelivered), "apply_anyway": delivery in apply_anyway}
        rows.append(new_row(delivery, due_at=due_at, **flags))
        occupied.add(delivery.line)
    size = min(200, _BYTES_PER_STATEMENT // max(len(row.fields) for row in rows) + 1)
    with guarded_transaction(alias):
        rows_on(alias).bulk_create(rows, batch_size=size, ignore_conflicts=True)
    # The row ahead may have finished, and looked for a successor, before ours committed.
    promote(alias, joined)


def promote(alias: str, lines: Iterable[int | None]) -> None:
    """Make the first row of each line due. Call this after the change to the line has committed."""
    for line in set(lines) - {None}:
        in_line = rows_on(alias).filter(line=line).order_by("id")
        first = in_line.values_list("id", "state", "due_at").first()
        if first and first[1:] == (State.WAITING, None):
            _make_due(alias, [first[0]])


def _make_due(alias: str, ids: Sequence[int]) -> None:
    behind = rows_on(alias).filter(id__in=ids, state=State.WAITING, due_at=None)
    behind.update(due_at=DatabaseNow())


def _has_row_ahead(alias: str) -> Exists:
    return Exists(rows_on(alias).filter(line=OuterRef("line"), id__lt=OuterRef("id")))


def promote_stranded(alias: str, stream: str, group: str) -> None:
    """Catch the lines whose worker died between finishing one row and promoting the next."""
    behind = rows_on(alias).filter(state=State.WAITING, stream=stream, group=group, due_at=None)
    while ids := list(behind.exclude(_has_row_ahead(alias)).values_list("id", flat=True)[:500]):
        _make_due(alias, ids)


def is_first_in_line(row: FailedEvent) -> bool:
    assert row._state.db is not None
    in_line = rows_on(row._state.db).filter(line=row.line).order_by("id")
    return in_line.values_list("id", flat=True).first() == row.id


def already_stored(deliveries: Sequence[Delivery]) -> tuple[set[str], set[int]]:
    """The identities that have a row, and the lines that are occupied."""
    alias = deliveries[0].group.options.using
    return sql.select_stored(alias, [d.identity for d in deliveries], [d.line for d in deliveries])
