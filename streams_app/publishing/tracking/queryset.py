"""Bulk writes that publish one event for each row that they really change."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from django.core.exceptions import EmptyResultSet, FullResultSet
from django.db import NotSupportedError, connections, transaction
from django.db.models import Model, Q, QuerySet
from django.db.models.constants import OnConflict
from django.db.models.sql import UpdateQuery

from streams_app.publishing.tracking.capture import Capture, active_links, capturing
from streams_app.publishing.tracking.links import Link, tables_of
from streams_app.publishing.tracking.tracker import CHUNK
from streams_app.storage import sql

M = TypeVar("M", bound=Model)


def _unique_field_sets(model: Any) -> list[list[Any]]:
    meta = model._meta
    names = [*meta.unique_together, *(c.fields for c in meta.total_unique_constraints)]
    single = [[field] for field in meta.concrete_fields if field.unique and not field.primary_key]
    return [list(meta.pk_fields), *single, *([meta.get_field(n) for n in set_] for set_ in names)]


def _is_expression(value: Any) -> bool:
    return hasattr(value, "resolve_expression")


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
            sql.take_write_lock(connections[alias])
            for pks in self._pks_in_chunks(whole=self._needs_one_statement(update, assigned)):
                with capturing(alias) as capture:
                    for link in links:
                        capture.watch_stored(link, self.model, pks)
                        moved_to = [v for field, _, v in assigned if field.attname == link.column]
                        capture.watch(link, [getattr(v, link.lookup, v) for v in moved_to])
                    # The filter stays on, so a compare-and-set is judged under the lock.
                    chunk = self.using(alias).filter(pk__in=pks)
                    count += super(TrackedQuerySet, chunk).update(**values)
        self._result_cache = None
        return count

    update.alters_data = True  # type: ignore[attr-defined]

    def _check_followable(self, links: Sequence[Link], assigned: Sequence[Any]) -> None:
        owners = {link.column for link in links if link.through}
        for field, _, value in assigned:
            is_key = field in field.model._meta.pk_fields
            if is_key or (field.attname in owners and _is_expression(value)):
                raise NotSupportedError(
                    f"update() cannot tell which tracked rows this change of {field} affects. "
                    "Delete and re-create the rows, or use streams_app.muted()."
                )

    def _needs_one_statement(self, update: Any, assigned: Sequence[Any]) -> bool:
        """Whether updating one chunk could change what happens to the next."""
        computed = [(field, value) for field, _, value in assigned if _is_expression(value)]
        tables = tables_of(self.model)
        unique = {f for table in tables for fields in _unique_field_sets(table) for f in fields}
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
            links = active_links(self.model)
            own = [link for link in links if not link.through]
            for link in links:
                if link.through:
                    capture.watch(link, [getattr(obj, link.column) for obj in objs])
            if not own:
                return insert(objs, fields, **options)
            return self._insert_watched(capture, own, objs, fields, options)

    _insert.alters_data = True  # type: ignore[attr-defined]
    _insert.queryset_only = False  # type: ignore[attr-defined]

    def _insert_watched(
        self, capture: Capture, links: list[Link], objs: Any, fields: Any, options: dict[str, Any]
    ) -> Any:
        insert = super()._insert  # type: ignore[misc]
        on_conflict = options.get("on_conflict")
        returning = options.get("returning_fields") or []
        pk_fields = self.model._meta.pk_fields  # type: ignore[attr-defined]
        keys_known = self.model._meta.pk in fields and all(
            not _is_expression(obj.pk) for obj in objs
        )
        result: Any = []
        if on_conflict is None and (keys_known or len(pk_fields) > 1):
            result = insert(objs, fields, **options)
            created = [obj.pk for obj in objs]
        elif on_conflict is None and returning:
            result = insert(objs, fields, **options)
            created = [row[returning.index(self.model._meta.pk)] for row in result]
        else:
            # Inserting first, and asking which rows were new, stays exact when another
            # transaction creates one of them at the same moment.
            created = self._insert_new(objs, fields, OnConflict.IGNORE if on_conflict else None)
        for link in links:
            capture.expect(link, link.values_for(self.model, self.db, created))
        if on_conflict == OnConflict.UPDATE:
            rivals = self._conflicting_pks(objs, options.get("unique_fields"))
            for link in links:
                capture.watch_stored(link, self.model, rivals)
            result = insert(objs, fields, **options)
        return result

    def _insert_new(self, objs: Any, fields: Any, on_conflict: OnConflict | None) -> list[Any]:
        """Insert, and return the primary keys of the rows that were really added."""
        insert = super()._insert  # type: ignore[misc]
        pk_fields = list(self.model._meta.pk_fields)  # type: ignore[attr-defined]
        options = {"using": self.db, "on_conflict": on_conflict, "returning_fields": pk_fields}
        if connections[self.db].features.can_return_rows_from_bulk_insert:
            rows = [row for row in insert(objs, fields, **options) if row]
            return [tuple(row) if len(pk_fields) > 1 else row[0] for row in rows]
        if pk_fields[0] not in fields:
            # MySQL reports a generated key only for a single row.
            return [pk for obj in objs if (pk := insert([obj], fields, **options)[0][0])]
        stored = self.model._base_manager.using(self.db).filter(pk__in=[obj.pk for obj in objs])
        before = set(stored.select_for_update().values_list("pk", flat=True))
        insert(objs, fields, using=self.db, on_conflict=on_conflict)
        return [pk for pk in stored.values_list("pk", flat=True) if pk not in before]

    def _conflicting_pks(self, objs: Any, unique_fields: Any) -> list[Any]:
        matches = []
        for fields in [unique_fields] if unique_fields else _unique_field_sets(self.model):
            if any(field.generated for field in fields):
                raise NotSupportedError(
                    "bulk_create() cannot tell which tracked rows conflict on a generated field."
                )
            keys = [
                {field.attname: getattr(obj, field.attname) for field in fields} for obj in objs
            ]
            if len(fields) == 1:
                name = fields[0].attname
                matches.append(Q(**{f"{name}__in": [key[name] for key in keys]}))
            else:
                matches += [Q(**key) for key in keys]
        rows = self.model._base_manager.using(self.db).filter(Q(*matches, _connector=Q.OR))
        return list(rows.order_by().values_list("pk", flat=True))
