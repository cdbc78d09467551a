"""Choose rows of our tables, and go through them without meeting one that has changed."""

from collections.abc import Iterator
from typing import Any

from django.db.models import Q, QuerySet

from streams_app.core.declarations import registry
from streams_app.core.hashing import hash64

Rows = QuerySet[Any]
CHUNK = 500


def spellings(term: str) -> set[str]:
    """As typed, and without the spaces or quotes that come with copying."""
    text = term.encode(errors="replace").decode()
    return {text, text.strip(), text.strip().strip("\"'")}


def about(term: str) -> Q:
    """Rows with this business ID or key, in any of our tables."""
    hashes = set(map(hash64, spellings(term)))
    return Q(business_hash__in=hashes) | Q(key_hash__in=hashes)


def of_group(rows: Rows, name: str) -> Rows:
    """`name` may be "stream/group", as it is printed. A renamed group's rows have its old name."""
    named = [group for group in registry.groups() if name in (group.name, str(group))]
    own = [Q(stream=group.stream.name, group=group.stored_name) for group in named]
    stream, _, short = name.rpartition("/")
    return rows.filter(Q(Q(group=name), Q(stream=stream, group=short), *own, _connector=Q.OR))


def id_chunks(rows: Rows, size: int = CHUNK) -> Iterator[list[int]]:
    """In the order in which they were stored. A row that comes back meanwhile is not met twice."""
    ids = list(rows.order_by("id").values_list("id", flat=True))
    return (ids[start : start + size] for start in range(0, len(ids), size))


def version_chunks(rows: Rows) -> Iterator[dict[int, int]]:
    """Like `id_chunks`, for failed events: each ID with the version that was chosen."""
    found = list(rows.order_by("id").values_list("id", "version"))
    return (dict(found[start : start + CHUNK]) for start in range(0, len(found), CHUNK))


def lock_unchanged(table: Rows, versions: dict[int, int]) -> Rows:
    """In a transaction. Of two operators who race, only the first finds a row unchanged."""
    locked = table.filter(id__in=versions).order_by("id").select_for_update()
    found = locked.values_list("id", "version")
    return table.filter(id__in=[row for row, version in found if versions[row] == version])
