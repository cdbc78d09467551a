"""What the housekeeping tasks share."""

from typing import Any

from django.db.models import QuerySet

BATCH = 1000


def delete_batch(rows: "QuerySet[Any]") -> bool:
    """Return whether more may be left."""
    ids = list(rows.order_by().values_list("id", flat=True)[:BATCH])
    if ids:
        # One statement, with no signals and no transaction to leave open.
        rows.filter(id__in=ids).order_by()._raw_delete(rows.db)  # type: ignore[attr-defined]
    return len(ids) == BATCH
