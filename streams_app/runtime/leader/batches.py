"""What the housekeeping tasks share."""

import time
from collections.abc import Callable
from typing import Any

from django.db.models import QuerySet

BATCH = 1000


def raw_delete(rows: Any) -> None:
    """In one statement, with no signals and no transaction to leave open."""
    rows._raw_delete(rows.db)


def delete(
    rows: "QuerySet[Any]", deadline: float, remove: Callable[[Any], object] = raw_delete
) -> bool:
    """Delete in batches until the deadline, and at least one. Return whether more may be left."""
    while ids := list(rows.values_list("pk", flat=True)[:BATCH]):
        remove(rows.model._base_manager.using(rows.db).filter(pk__in=ids))
        if len(ids) < BATCH or time.monotonic() > deadline:
            break
    return len(ids) == BATCH
