"""Read and lock the rows of a user's table."""

from typing import Any

from django.db import connections
from django.db.models import Model, QuerySet

from streams_app.db import orm_caches


def all_rows(model: type[Model], alias: str) -> QuerySet[Any]:
    """Past every manager: even the base manager may hide rows or add joins."""
    return orm_caches.uncached(QuerySet(model, using=alias).order_by())


def in_key_order(rows: QuerySet[Any]) -> QuerySet[Any]:
    """By the columns themselves, since "pk" on a relation would follow its `Meta.ordering`."""
    return rows.order_by(*(field.attname for field in rows.model._meta.pk_fields))


def locked(rows: QuerySet[Any], **options: bool) -> QuerySet[Any]:
    """As an UPDATE would lock them, which leaves others free to refer to them."""
    no_key = connections[rows.db].features.has_select_for_no_key_update
    return rows.select_for_update(no_key=no_key, **options)  # type: ignore[arg-type]


def lock_matching(rows: QuerySet[Any], where: str, params: Any) -> list[Any]:
    """Like a write with this WHERE, it checks a row again after waiting for its lock."""
    matching = in_key_order(rows.extra(where=[where], params=params))
    return list(locked(matching).values_list("pk", flat=True))
