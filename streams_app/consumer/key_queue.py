"""The `FailedEvent` table: a queue for each key that has events waiting, and the dead letters."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from django.db import IntegrityError, connections
from django.db.models import F, Q, QuerySet

from streams_app.consumer.delivery import Delivery
from streams_app.consumer.failure import Failure
from streams_app.core import chunks, clock, codec
from streams_app.core.entries import Fields
from streams_app.core.hashing import hash64
from streams_app.core.message import wire_time
from streams_app.core.text import printable, shorten
from streams_app.db import inbox
from streams_app.db.clock import DatabaseNow, database_now
from streams_app.db.dialects import dialect_of
from streams_app.db.statements import BYTES_PER_STATEMENT, ROWS_PER_STATEMENT
from streams_app.db.transactions import guarded_transaction
from streams_app.errors import Superseded
from streams_app.models import FailedEvent

State, Claim = FailedEvent.State, FailedEvent.Run
UNCLAIMED = {"owner": "", "run": Claim.NONE.value, "waits_for": None}
HISTORY_KEPT = 20
LONGEST_PUT_OFF = 3.0
"""Seconds that an event waits when it needs another worker."""
_APPEND_TRIES = 5
_NEW_ROW = {
    **dict.fromkeys(["edited_fields", "run", "decided_by", "cause", "error", "traceback"], ""),
    "state": State.WAITING.value,
    "version": 0,
    "attempts": 0,
    "history": "[]",
}


def rows_on(alias: str) -> QuerySet[FailedEvent]:
    return FailedEvent.objects.using(alias)


def waiting(alias: str, ids: Iterable[int]) -> QuerySet[FailedEvent]:
    # With `state = …`, stale statistics send PostgreSQL through every waiting row.
    others = [state for state in State.values if state != State.WAITING]
    return rows_on(alias).filter(id__in=ids).exclude(state__in=others)


def find(deliveries: Sequence[Delivery]) -> tuple[set[str], set[int]]:
    """The identities that have a row, and the queues that are occupied."""
    alias = deliveries[0].group.options.using
    names = {delivery.identity: delivery.identity for delivery in deliveries}
    earlier = [(d.identity_within(""), d.identity) for d in deliveries if d.had_no_namespace]
    found = inbox.select_stored(alias, [*names, *dict(earlier)])
    stored = {own for name, own in [*names.items(), *earlier] if name in found}
    return stored, set(inbox.select_occupied(alias, list({d.queue for d in deliveries})))


# What a row holds


def _cut_to_fit(fields: Fields, alias: str) -> Fields:
    room = dialect_of(connections[alias]).largest_stored_entry
    if sum(map(len, fields)) + 2 * len(fields) < room:
        return fields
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
        key = printable(delivery.key.decode().partition("\0")[0])[:255]
    return {
        "event_id": event_id,
        "type": event_type,
        "key": key,
        "business_id": business_id,
        "tenant": delivery.tenant,
        "key_hash": hash64(key),
        "business_hash": hash64(business_id),
    }


def _new_row(delivery: Delivery) -> dict[str, Any]:
    group, entry, now = delivery.group, delivery.entry, clock.now()
    return {
        **_NEW_ROW,
        **describing_columns(delivery),
        "identity": delivery.identity,
        "stream": group.stream.name,
        "group": group.stored_name,
        "partition": entry.partition,
        "entry_id": entry.id,
        "fields": codec.dump_fields(_cut_to_fit(entry.fields, group.options.using)),
        "created_at": now,
        "updated_at": now,
        "home_line": delivery.queue,
        "line": delivery.queue,
        "owner": printable(delivery.holder)[:120],
        "crashes": int(delivery.redelivered),
        "apply_anyway": False,
        "batch_limit": delivery.batch_limit,
    }


def with_history(row: FailedEvent | None, attempt: int | None, text: str, by: str) -> str:
    note = {"time": wire_time(clock.now()), "attempt": attempt, "by": by}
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


# Changing rows. Each change raises the version, so that a stale worker's writes match nothing.


def _ids_by_version(rows: Iterable[FailedEvent]) -> dict[int, list[int]]:
    ids = defaultdict(list)
    for row in rows:
        ids[row.version].append(row.id)
    return ids


def unchanged(rows: Sequence[FailedEvent]) -> QuerySet[FailedEvent]:
    """Those that nobody has changed since they were read."""
    assert rows[0]._state.db is not None
    versions = [Q(version=version, id__in=ids) for version, ids in _ids_by_version(rows).items()]
    return rows_on(rows[0]._state.db).filter(Q(*versions, _connector=Q.OR))


def update(row: FailedEvent, *conditions: Q, **values: Any) -> None:
    rows = unchanged([row]).filter(*conditions)
    if not rows.update(**{"version": F("version") + 1, "updated_at": clock.now(), **values}):
        raise Superseded


def store(delivery: Delivery, **values: Any) -> None:
    """Write the delivery's one row. Call this inside a transaction."""
    if delivery.row is not None:
        update(delivery.row, **UNCLAIMED | values)
        return
    rows = rows_on(delivery.group.options.using)
    copy = rows.filter(identity=delivery.identity, run=Claim.NONE).exclude(owner="")
    if copy.update(
        **{"version": F("version") + 1, "updated_at": clock.now(), **UNCLAIMED, **values}
    ):
        return
    try:
        rows.create(**_new_row(delivery) | values)
    except IntegrityError as error:
        raise Superseded from error


def resolve(deliveries: Sequence[Delivery]) -> None:
    """In the handler's transaction: close the rows that dedup could not keep from running again.

    The others wait for `delete`, as entries wait for XACK.
    """
    for row in [d.row for d in deliveries if d.row and (d.row.first_dead_at or d.row.apply_anyway)]:
        # A former dead letter stays, so that a resend cannot bring it back.
        if row.first_dead_at:
            update(row, state=State.RESOLVED, line=None, due_at=None, **UNCLAIMED)
        elif not delete([row]):
            raise Superseded


def delete(rows: Sequence[FailedEvent]) -> int:
    return unchanged(rows)._raw_delete(rows[0]._state.db)  # type: ignore[attr-defined]


def defer(deliveries: Sequence[Delivery]) -> None:
    """Leave events to wait their turn in their queues, using no attempt."""
    if rows := [delivery.row for delivery in deliveries if delivery.row]:
        _save_batch_limits(deliveries)
        refund = int(rows[0].run != Claim.BURYING)
        values = {"attempts": F("attempts") - refund, "due_at": None, **UNCLAIMED}
        unchanged(rows).update(version=F("version") + 1, **values)
    else:
        append(deliveries)


def _save_batch_limits(deliveries: Sequence[Delivery]) -> None:
    changed = defaultdict(list)
    for delivery in deliveries:
        if delivery.row and delivery.batch_limit not in (0, delivery.row.batch_limit):
            changed[delivery.batch_limit].append(delivery.row)
    for limit, rows in changed.items():
        unchanged(rows).update(batch_limit=limit)


def firsts(deliveries: Sequence[Delivery]) -> list[Delivery]:
    """The first for each queue."""
    return list({delivery.queue: delivery for delivery in reversed(deliveries)}.values())


def put_off(columns: dict[Delivery, dict[str, Any]], wait: float) -> None:
    """Store a run's events, each with its own columns. All their queues come due together."""
    run = list(columns)
    alias, leading = run[0].group.options.using, set(firsts(run))
    with guarded_transaction(alias):
        due = (
            DatabaseNow(wait)
            if len(leading) == 1
            else database_now(alias) + int(wait * clock.SECOND)
        )
        for delivery in run:
            store(delivery, due_at=due if delivery in leading else None, **columns[delivery])


def append(
    deliveries: Sequence[Delivery], columns: Callable[[Delivery], dict[str, Any]] | None = None
) -> None:
    """Put those that have no row at the end of their queues, in order, each with its `columns`."""
    alias = deliveries[0].group.options.using
    for tries in range(1, _APPEND_TRIES + 1):
        stored, occupied = find(deliveries)
        joined, rows = set(occupied), []
        for delivery in deliveries:
            if delivery.identity not in stored:
                row = _new_row(delivery) | (columns(delivery) if columns else {})
                rows.append(row | {"due_at": delivery.queue not in occupied})
                stored.add(delivery.identity)
                occupied.add(delivery.queue)
        try:
            _insert(alias, rows)
            break
        except IntegrityError:
            # Skipping the rows that a rival wrote meanwhile could give later events lower IDs.
            if tries == _APPEND_TRIES:
                raise
    # The row ahead may have finished, and looked for a successor, before ours committed.
    promote(alias, joined)


def _insert(alias: str, rows: list[dict[str, Any]]) -> None:
    limits = {"most_items": ROWS_PER_STATEMENT, "most_bytes": BYTES_PER_STATEMENT}
    with guarded_transaction(alias):
        for chunk in chunks.bounded(rows, lambda row: len(row["fields"]), **limits):
            inbox.insert_stored(alias, chunk)


def promote(alias: str, queues: Iterable[int | None], *, keep_turn: bool = False) -> None:
    """Make the first row of each queue due. Call this once the change to it has committed.

    It goes behind the rows that are due already, unless it was claimed and never had its turn.
    """
    found = inbox.select_occupied(alias, [queue for queue in set(queues) if queue is not None])
    _make_due(alias, list(filter(None, found.values())), keep_turn)


def hurry_for_new_code(alias: str, stream: str, group: str) -> None:
    """An older worker may just have put off what this one can handle."""
    soon = (DatabaseNow(), DatabaseNow(LONGEST_PUT_OFF))
    rows = rows_on(alias).filter(stream=stream, group=group, due_at__range=soon, run=Claim.NONE)
    ids = rows.filter(waits_for=FailedEvent.Wait.NEWER_WORKER).values_list("id", flat=True)
    for some in chunks.in_chunks(list(ids)):
        waiting(alias, some).filter(run=Claim.NONE).exclude(due_at=None).update(
            due_at=DatabaseNow()
        )


def promote_stranded(alias: str, stream: str, group: str, after: int, deadline: float) -> int:
    """Catch the queues whose worker died between finishing one row and promoting the next.

    Return the row to go on after, or 0 once all have been looked at.
    """
    while ids := inbox.select_not_due(alias, stream, group, after, ROWS_PER_STATEMENT):
        _make_due(alias, inbox.select_stranded(alias, ids))
        after = ids[-1]
        if time.monotonic() > deadline:
            return after
    return 0


def _make_due(alias: str, ids: Sequence[int], keep_turn: bool = False) -> None:
    if ids:
        waiting(alias, ids).filter(due_at=None).update(due_at=0 if keep_turn else DatabaseNow())
