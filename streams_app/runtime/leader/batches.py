"""What the housekeeping tasks share."""

import time
from typing import Any

from django.db.models import QuerySet

BATCH = 1000


def delete(rows: "QuerySet[Any]", deadline: float) -> bool:
    """Delete in batches until the deadline, and at least one. Return whether more may be left."""
    while ids := list(rows.values_list("id", flat=True)[:BATCH]):
        # By ID alone, in one statement, with no signals and no transaction to leave open.
        batch = rows.model._base_manager.using(rows.db).filter(id__in=ids)
        batch._raw_delete(rows.db)
        if len(ids) < BATCH or time.monotonic() > deadline:
            break
    return len(ids) == BATCH
