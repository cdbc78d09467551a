"""Bulk writes that publish one event for each row that they really change."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from django.core.exceptions import EmptyResultSet, FullResultSet
from django.db import NotSupportedError, connections, transaction
from django.db.models import Model, QuerySet
from django.db.models.sql import UpdateQuery

from streams_app.db.transactions import take_write_lock
from streams_app.tracking.capture import active_links, capturing
from streams_app.tracking.inserts import CapturedInsert, is_expression, unique_field_sets
from streams_app.tracking.links import Link, tables_of
from streams_app.tracking.tracker import CHUNK

M = TypeVar("M", bound=Model)


class TrackedQuerySet(QuerySet[M]):
    """Use as `objects = TrackedQuerySet.as_manager()`, or as a base of your own QuerySet."""

    # `save()` reaches `_insert` too when this is the base manager, and captures for itself.
    _in_bulk_create = False

    def _alias_for_write(self) -> str:
        self._for_write = True
        return self.db

    def update(self, **values: Any) -> int:
        links = active_links(self.model, values)
        if not links or self.query.is_sliced or self.query.combinator or not values:
            return super().update(**values)
        alias = self._alias_for_write()
        update: Any = self.query.chain(UpdateQuery)
        update.add_update_values(values)
        assigned = [*update.values, *(v for each in update.related_updates.values() for v in each)]
        self._check_followable(links, assigned)
        count = 0
        with transaction.atomic(using=alias, savepoint=False):
            take_write_lock(connections[alias])
            whole = self._needs_one_statement(update, assigned)
            # Order matters only to unique columns, and MariaDB miscomputes some ordered updates.
            rows = (self if whole else self.order_by()).using(alias)
            for pks in self._pks_in_chunks(whole=whole):
                with capturing(alias) as capture:
                    for link in links:
                        capture.watch_stored(link, self.model, pks)
                        moved_to = [v for field, _, v in assigned if field.attname == link.column]
                        capture.watch(link, [getattr(v, link.lookup, v) for v in moved_to])
                    # The filter stays on, so a compare-and-set is judged under the lock.
                    chunk = rows.filter(pk__in=pks)
                    count += super(TrackedQuerySet, chunk).update(**values)
        self._result_cache = None
        return count

    update.alters_data = True  # type: ignore[attr-defined]

    def _check_followable(self, links: Sequence[Link], assigned: Sequence[Any]) -> None:
        owners = {link.column for link in links if link.through}
        for field, _, value in assigned:
            is_key = field in field.model._meta.pk_fields
            if is_key or (field.attname in owners and is_expression(value)):
                raise NotSupportedError(
                    f"update() cannot tell which tracked rows this change of {field} affects. "
                    "Delete and re-create the rows, or use streams_app.muted()."
                )

    def _needs_one_statement(self, update: Any, assigned: Sequence[Any]) -> bool:
        """Whether updating one chunk could change what happens to the next."""
        computed = [(field, value) for field, _, value in assigned if is_expression(value)]
        tables = tables_of(self.model)
        unique = {f for table in tables for fields in unique_field_sets(table) for f in fields}
        unique |= {
            table._meta.get_field(name)
            for table in tables
            for constraint in table._meta.constraints
            for name in getattr(constraint, "fields", ())
        }
        if any(field in unique for field, _ in computed):
            return True
        compiler = update.get_compiler(self.db)
        try:
            text = self.order_by().values("pk").query.get_compiler(self.db).as_sql()[0]
        except EmptyResultSet:
            return False
        for _, value in computed:
            try:
                text += f" {compiler.compile(value.resolve_expression(update))[0]}"
            except (EmptyResultSet, FullResultSet):
                continue
        names = "|".join(re.escape(table._meta.db_table) for table in tables)
        reads = re.findall(rf"\b(?:FROM|JOIN)\s+[\"`]?({names})\b", text, re.IGNORECASE)
        return len(reads) > len(set(reads))

    def _pks_in_chunks(self, *, whole: bool) -> Iterator[list[Any]]:
        pks = self.order_by("pk").values_list("pk", flat=True)
        pks.query.select_for_update = False
        pks.query.standard_ordering = True
        if whole:
            yield list(dict.fromkeys(pks))
            return
        # Ordering by the column itself, since "pk" on a relation would follow its Meta.ordering.
        pks = pks.order_by(*(field.attname for field in self.model._meta.pk_fields))  # type: ignore[attr-defined]
        chunk = list(pks[:CHUNK])
        while chunk:
            yield list(dict.fromkeys(chunk))
            chunk = list(pks.filter(pk__gt=chunk[-1])[:CHUNK]) if len(chunk) == CHUNK else []

    def bulk_update(self, objs: Any, fields: Any, batch_size: int | None = None) -> int:
        # Each chunk of `update` would repeat a larger batch's whole CASE expression.
        if active_links(self.model) and (batch_size is None or batch_size > CHUNK):
            batch_size = CHUNK
        return super().bulk_update(objs, fields, batch_size)

    bulk_update.alters_data = True  # type: ignore[attr-defined]

    def bulk_create(
        self, objs: Any, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> list[M]:
        if not active_links(self.model):
            return super().bulk_create(objs, batch_size, *args, **kwargs)
        inserter = self.using(self._alias_for_write())
        inserter._in_bulk_create = True
        size = CHUNK if batch_size is None else min(batch_size, CHUNK)
        return super(TrackedQuerySet, inserter).bulk_create(objs, size, *args, **kwargs)

    bulk_create.alters_data = True  # type: ignore[attr-defined]

    def _insert(self, objs: Any, fields: Any, **options: Any) -> Any:
        insert = super()._insert  # type: ignore[misc]
        if not self._in_bulk_create:
            return insert(objs, fields, **options)
        with capturing(self.db) as capture:
            return CapturedInsert(self.model, capture, insert, fields, options).run(objs)

    _insert.alters_data = True  # type: ignore[attr-defined]
    _insert.queryset_only = False  # type: ignore[attr-defined]
