"""Give a group the events that it has missed, unless that would reorder them."""

import logging
from collections.abc import Sequence
from typing import Any

from django.db.models import F, Max
from django.db.models.functions import Greatest

from streams_app.audit.ledger import Ledger, audit_record
from streams_app.consumer import key_queue
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.restore import load_rows
from streams_app.core import clock
from streams_app.core.entries import position_at
from streams_app.models import OutboxEvent, ProcessedEvent
from streams_app.models.fields import TENANT

logger = logging.getLogger("streams_app")

_NOTE = "The audit found that the group had passed this event without an outcome."


def _last_applied(ledger: Ledger, rows: Sequence[OutboxEvent]) -> dict[tuple[int, str], int]:
    """For each key and tenant, when the last event that the group applied was first sent."""
    stream, name = ledger.group.stored_as
    processed = ProcessedEvent.objects.using(ledger.group.options.using)
    of_keys = processed.filter(
        key_hash__in={row.key_hash for row in rows}, group=name, stream=stream
    )
    newest = of_keys.values("key_hash", own_tenant=TENANT).annotate(last=Max("id"))
    ids = list(newest.values_list("last", flat=True))
    last = list(
        processed.filter(id__in=ids).values_list("key_hash", TENANT, "event_id", "processed_at")
    )
    # Another producer's event has no row here, so go by when it was applied.
    found = {(key, tenant): position_at(clock.to_instant(time)) for key, tenant, _, time in last}
    outbox = OutboxEvent.objects.using(ledger.alias).filter(
        key_hash__in=[row[0] for row in last], event_id__in=[row[2] for row in last]
    )
    sent = outbox.values_list("key_hash", TENANT, "first_position")
    return found | {(key, tenant): first or 0 for key, tenant, first in sent}


def _queue(ledger: Ledger, rows: Sequence[OutboxEvent]) -> None:
    """Each is queued as a replay would be, so the worker's check for overtaking applies."""
    last, deliveries = _last_applied(ledger, rows), ledger.deliveries(rows)
    columns: dict[Delivery, dict[str, Any]] = {}
    for row, delivery in zip(rows, deliveries, strict=True):
        overtaken = last.get((row.key_hash, row.tenant or ""), 0) > (row.first_position or 0)
        columns[delivery] = {
            "unless_overtaken": True,
            "first_dead_at": 1 if overtaken else clock.now(),
            "decided_by": "the audit",
            "cause": "Missed",
            "error": _NOTE,
            "history": key_queue.with_history(None, None, _NOTE, "the audit"),
        }
    key_queue.append(deliveries, columns.__getitem__)


def repair(ledger: Ledger, holes: Sequence[int]) -> None:
    for rows in load_rows(ledger.alias, holes):
        _queue(ledger, rows)
    group, count = ledger.group, len(holes)
    left = Greatest(F("holes") - count, 0)
    audit_record(group).update(repaired=F("repaired") + count, repaired_at=clock.now(), holes=left)
    logger.warning(
        "The audit found %d events that %s had missed, and has queued them", count, group
    )
