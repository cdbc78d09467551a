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
    first, *others = (field.name for field in rows.model._meta.pk_fields)
    # A list of composite keys would become a thousand ORs, which SQLite refuses.
    table = rows if others else rows.model._base_manager.using(rows.db)
    while ids := list(rows.values_list(first, flat=True)[:BATCH]):
        remove(table.filter(**{f"{first}__in": ids}).order_by())
        if len(ids) < BATCH or time.monotonic() > deadline:
            break
    return len(ids) == BATCH
