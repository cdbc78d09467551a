"""Follow `DB_CASCADE` and its kin, which change rows without Django loading them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from django.db.models.deletion import get_candidate_relations_to_delete

from streams_app.core.chunks import in_chunks
from streams_app.tracking.capture import Capture, active_links
from streams_app.tracking.rows import all_rows


@cache
def _referring(model: Any) -> list[tuple[Any, bool]]:
    """The foreign keys to it that the database acts on, and whether it deletes their rows."""
    relations: Any = get_candidate_relations_to_delete(model._meta)
    fields = [relation.field for relation in relations]
    actions = {field: getattr(field.remote_field.on_delete, "__name__", "") for field in fields}
    return [(field, name == "DB_CASCADE") for field, name in actions.items() if name[:3] == "DB_"]


def _links(field: Any, deletes: bool) -> list[Any]:
    return active_links(field.model, None if deletes else [field.name])


def reaches_tracked(model: Any, seen: frozenset[Any] = frozenset()) -> bool:
    return model not in seen and any(
        _links(field, deletes) or (deletes and reaches_tracked(field.model, seen | {model}))
        for field, deletes in _referring(model)
    )


def watch(capture: Capture, model: Any, pks: Sequence[Any]) -> None:
    """Watch what deleting these rows will change. Their locks keep new references out."""
    seen, waiting = {(model, pk) for pk in pks}, [(model, pks)]
    while waiting:
        model, pks = waiting.pop()
        for some in in_chunks(pks) if reaches_tracked(model) else ():
            going = all_rows(model, capture.alias).filter(pk__in=some)
            list(going.select_for_update().values_list("pk"))
            for field, deletes in _referring(model):
                rows = all_rows(field.model, capture.alias).filter(**{f"{field.name}__in": going})
                found = [
                    pk for pk in rows.values_list("pk", flat=True) if (field.model, pk) not in seen
                ]
                for link in _links(field, deletes):
                    capture.watch_stored(
                        link, field.model, found, deleting=deletes and not link.through
                    )
                if deletes:
                    seen.update((field.model, pk) for pk in found)
                    waiting.append((field.model, found))
