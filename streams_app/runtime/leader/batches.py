"""What the housekeeping tasks share."""

import time
from typing import Any

from django.db.models import QuerySet

from streams_app.consumer.stored import decisions
from streams_app.models import StoredEvent

BATCH = 1000


def _raw_delete(rows: Any) -> None:
    """In one statement, with no signals and no transaction to leave open."""
    rows._raw_delete(rows.db)


def delete(rows: "QuerySet[Any]", deadline: float) -> bool:
    """Delete in batches until the deadline, and at least one. Return whether more may be left."""
    while ids := list(rows.values_list("id", flat=True)[:BATCH]):
        batch = rows.model._base_manager.using(rows.db).filter(id__in=ids)
        (decisions.prune if rows.model is StoredEvent else _raw_delete)(batch)
        if len(ids) < BATCH or time.monotonic() > deadline:
            break
    return len(ids) == BATCH
