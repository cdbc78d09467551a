"""What a stored event's row holds."""

import json
from typing import Any

from django.db import connections

from streams_app.consumer.delivery import Delivery
from streams_app.consumer.failure import Failure
from streams_app.core import clock, codec
from streams_app.core.entries import Fields
from streams_app.core.hashing import hash64
from streams_app.core.message import wire_time
from streams_app.core.text import printable, shorten
from streams_app.db.clock import session_now
from streams_app.db.dialects import dialect_of
from streams_app.errors import Retry
from streams_app.models import StoredEvent

HISTORY_KEPT = 20
_NEW_ROW = {
    **dict.fromkeys(["edited_fields", "claim_kind", "decided_by", "cause", "error"], ""),
    "traceback": "",
    "state": StoredEvent.State.WAITING.value,
    "version": 0,
    "attempts": 0,
    "history": "[]",
    "apply_anyway": False,
}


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


def describing(delivery: Delivery) -> dict[str, Any]:
    if message := delivery.message:
        (event_id, event_type, key, business_id), tenant = message[:4], delivery.tenant
    else:
        event_id = event_type = business_id = ""
        key, tenant = codec.named_key_and_tenant(delivery.group.stream, delivery.entry)
    return {
        "event_id": event_id,
        "type": event_type,
        "key": key,
        "business_id": business_id,
        "tenant": tenant,
        "key_hash": hash64(key),
        "business_hash": hash64(business_id),
    }


def of_new_row(delivery: Delivery) -> dict[str, Any]:
    group, entry, alias = delivery.group, delivery.entry, delivery.group.options.using
    return {
        **_NEW_ROW,
        **describing(delivery),
        **dict.fromkeys(["created_at", "updated_at"], session_now(alias)),
        "identity": delivery.identity,
        "stream": group.stream.name,
        "group": group.stored_name,
        "partition": entry.partition,
        "entry_id": entry.id,
        "fields": codec.dump_fields(_cut_to_fit(entry.fields, alias)),
        "destination": delivery.shown_destination if delivery.named_destination else None,
        "turn": delivery.turn,
        "queue": delivery.queue,
        "active_queue": delivery.queue,
        "copy_of": printable(delivery.holder)[:120],
        "crashes": int(delivery.redelivered),
        "batch_limit": delivery.batch_limit,
    }


def history_with(row: StoredEvent | None, attempt: int | None, text: str, by: str) -> str:
    note = {"time": wire_time(clock.now()), "attempt": attempt, "by": by}
    history = [*(row.attempt_history() if row else []), {**note, "text": shorten(text, 300)}]
    return json.dumps(history[-HISTORY_KEPT:])


def of_failure(delivery: Delivery, failure: Failure, worker: str) -> dict[str, Any]:
    return {
        "attempts": delivery.attempt,
        "asked_to_retry": isinstance(failure.error, Retry),
        "cause": failure.cause,
        "error": failure.message,
        "traceback": failure.traceback,
        "history": history_with(delivery.row, delivery.attempt, failure.summary, worker),
    }
