"""Which tracked rows a write to some model's table can change."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from django.db.models import Model

from streams_app.core.chunks import in_chunks
from streams_app.tracking.rows import all_rows
from streams_app.tracking.tracker import Tracker

trackers: list[Tracker] = []


class Link(NamedTuple):
    """A row of the written model touches the tracked row whose `lookup` equals its `column`."""

    tracker: Tracker
    column: str
    lookup: str
    # The written model is the table behind a tracked many-to-many field.
    through: bool

    def affected_by(self, written: Any) -> bool:
        return self.through or written is None or self.tracker.affected_by(written)

    def values_for(self, model: type[Model], alias: str, pks: Sequence[Any]) -> list[Any]:
        """The `column` of these stored rows."""
        if self.column in ("pk", model._meta.pk.attname):
            return list(pks)
        rows = all_rows(model, alias)
        return [
            value
            for chunk in in_chunks(pks)
            for value in rows.filter(pk__in=chunk).values_list(self.column, flat=True)
        ]


def tables_of(model: Any) -> list[Any]:
    """The concrete models whose tables hold a row of `model`, its own first."""
    concrete = model._meta.concrete_model
    return [concrete, *(p for p in concrete._meta.get_parent_list() if not p._meta.proxy)]


def _links(tracker: Tracker, model: type[Model]) -> list[Link]:
    written, tracked = tables_of(model), tables_of(tracker.model)
    links = []
    if shared := next((table for table in tracked if table in written), None):
        pk = shared._meta.pk
        column, lookup = ("pk" if shared is own[0] else pk.attname for own in (written, tracked))
        links.append(Link(tracker, column, lookup, through=False))
    for field in tracker.many_to_many.values():
        through = field.remote_field.through
        if through._meta.concrete_model in written:
            owner = through._meta.get_field(field.m2m_field_name())
            links.append(Link(tracker, owner.attname, owner.target_field.attname, through=True))
    return links


@cache
def links_for(model: type[Model]) -> tuple[Link, ...]:
    return tuple(link for tracker in trackers for link in _links(tracker, model))


def add_tracker(tracker: Tracker) -> None:
    trackers.append(tracker)
    links_for.cache_clear()
