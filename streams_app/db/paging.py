"""Go through any number of rows in statements of a fixed size."""

from collections.abc import Iterator
from typing import Any

from django.db.models import QuerySet

PAGE = 2000
WINDOW = 50_000


def pages(
    rows: "QuerySet[Any]", order: str, *columns: str, size: int = PAGE
) -> Iterator[list[Any]]:
    """Tuples of `order`, the ID and the columns. An index must give `rows` in that order."""
    # "pk", since `order` may be "id" and Django 5.2.0 drops a column that is named twice.
    rest = listed = rows.order_by(*dict.fromkeys([order, "id"])).values_list(order, "pk", *columns)
    while page := list(rest[:size]):
        yield page
        if len(page) < size:
            return
        last, last_id = page[-1][:2]
        rest = listed.filter(**{f"{order}__gte": last}).exclude(**{order: last}, id__lte=last_id)


def each(rows: "QuerySet[Any]", order: str, *columns: str) -> Iterator[Any]:
    return (row for page in pages(rows, order, *columns) for row in page)


def windows(rows: "QuerySet[Any]", order: str) -> Iterator["QuerySet[Any]"]:
    """Parts of `rows` to count or aggregate. An index must give them in that order."""
    rest = rows
    while True:
        end = list(rest.order_by(order).values_list(order, flat=True)[WINDOW : WINDOW + 1])
        if not end:
            yield rest.order_by()
            return
        yield rest.filter(**{f"{order}__lte": end[0]}).order_by()
        rest = rows.filter(**{f"{order}__gt": end[0]})


def count(rows: "QuerySet[Any]", order: str) -> int:
    return sum(window.count() for window in windows(rows, order))
