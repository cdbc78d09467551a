"""Choose rows of our tables, and go through them without meeting one that has changed."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from django.db.models import Max, Min, Q, QuerySet

from streams_app.core import clock
from streams_app.core.declarations import registry
from streams_app.core.hashing import hash64
from streams_app.core.ids import time_of_id
from streams_app.db.aliases import outbox_aliases
from streams_app.models import OutboxEvent

Rows = QuerySet[Any]
CHUNK = 500
MOST_SCANNED = 100_000
_CLOCKS_DIFFER_BY = 30 * clock.SECOND


def spellings(term: str) -> set[str]:
    """As typed, and without the spaces or quotes that come with copying."""
    text = term.encode(errors="replace").decode()
    return {text, text.strip(), text.strip().strip("\"'")}


def about(term: str) -> Q:
    """Rows with this business ID or key, in any of our tables."""
    hashes = set(map(hash64, spellings(term)))
    return Q(business_hash__in=hashes) | Q(key_hash__in=hashes)


def _ends(rows: Rows) -> tuple[int, int]:
    """The lowest and the highest ID. On MySQL, Django 5.2 refuses `default=0` for an ID."""
    ends = rows.aggregate(first=Min("id"), last=Max("id"))
    return ends["first"] or 0, ends["last"] or -1


def _first_row_from(outbox: Rows, instant: int) -> int:
    """IDs rise with the time, which has no index."""

    def time_at(row_id: int) -> int:
        found = outbox.filter(id__gte=row_id).order_by("id").values_list("created_at", flat=True)
        return clock.to_instant(found.first() or clock.EPOCH)

    first, last = _ends(outbox)
    return first + bisect_left(range(first, last + 1), instant, key=time_at)


def _key_hashes_of(event_id: str) -> set[int]:
    """One of our own IDs begins with its time."""
    if (time := time_of_id(event_id)) is None:
        return set()
    found: set[int] = set()
    for outbox in map(OutboxEvent.objects.using, outbox_aliases()):
        ids = [_first_row_from(outbox, time + side * _CLOCKS_DIFFER_BY) for side in (-1, 1)]
        found.update(
            outbox.filter(id__range=ids, event_id=event_id).values_list("key_hash", flat=True)
        )
    return found


def with_id_or_type(rows: Rows, term: str) -> Q:
    """Neither has an index, so look among the newest rows, and for our own IDs by their keys."""
    texts = {text for text in spellings(term) if "\0" not in text}
    if hashes := {key_hash for text in texts for key_hash in _key_hashes_of(text)}:
        return Q(key_hash__in=hashes, event_id__in=texts)
    _, last = _ends(rows.model._base_manager.using(rows.db))
    return Q(Q(event_id__in=texts) | Q(type__in=texts), id__gt=last - MOST_SCANNED)


def search(rows: Rows, term: str) -> Rows:
    named = rows.filter(about(term))
    return named if named.exists() else rows.filter(with_id_or_type(rows, term))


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
