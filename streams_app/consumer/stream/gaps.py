"""Find the outbox rows whose entries were taken out of the middle or the head of a stream."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from streams_app.broker import Anchor, StreamKey
from streams_app.broker.groups import Removed
from streams_app.core import codec
from streams_app.core.entries import to_entry_id, to_position
from streams_app.db import paging
from streams_app.models import OutboxEvent, PartitionCursor
from streams_app.outbox.cursor import earlier_layouts_end, lost_rows, sent_rows, unsent_rows

_NEVER_SENT = 2**63


class Missing(NamedTuple):
    """These sort in the order in which they must run."""

    position: int
    """Where it was. Just before the first entry, if it was trimmed."""
    first_position: int
    row_id: int
    alias: str


def moved_rows(alias: str, cursor: PartitionCursor) -> Iterator[tuple[int, int, int]]:
    """The lost position, first position and ID of what the relay has resent, or is about to.

    A row goes from lost to sent, so in this order none is passed over.
    """
    unconfirmed = sent_rows(alias, cursor.stream, cursor.partition).filter(
        position__gt=cursor.acked_through
    )
    for rows in (lost_rows(alias, cursor.stream), unconfirmed):
        for _, row_id, lost, first in paging.each(
            rows, "position", "lost_position", "first_position"
        ):
            if lost is not None:
                yield lost, first, row_id


def displaced_rows(cursor: PartitionCursor, after: int) -> Iterator[tuple[int, int, int]]:
    """Resent behind later ones, and confirmed. A rewound or new group meets them again."""
    rows = sent_rows(cursor.alias, cursor.stream, cursor.partition)
    rows = rows.filter(position__gt=after, position__lte=cursor.acked_through)
    for window in paging.windows(rows, "position") if after < cursor.acked_through else ():
        yield from window.filter(displaced=True).values_list(
            "lost_position", "first_position", "id"
        )


def _still_in_place(
    alias: str, cursor: PartitionCursor, key: StreamKey, after: int, removed: Removed
) -> Iterator[tuple[int, int, int]]:
    rows = sent_rows(alias, cursor.stream, cursor.partition)
    rows = rows.filter(position__gt=after, position__lte=removed.through)
    resend = ("displaced", "lost_position")
    for page in paging.pages(rows, "position", "event_id", "first_position", *resend):
        trimmed = page[-1][0] < removed.head
        found = [False] * len(page) if trimmed else key.present([Anchor(r[0], r[2]) for r in page])
        for (at, row_id, _, first, is_displaced, lost), there in zip(page, found, strict=True):
            if not there:
                yield max(lost, after + 1) if is_displaced else at, first, row_id


def _before_unrecorded(
    alias: str, token: str, cursor: PartitionCursor, key: StreamKey, gap: int
) -> Iterator[int]:
    """If the outbox has no record of sending the entry after a gap, it has none of the gap either.

    The relay died before recording them, or the database has gone back to before it did.
    """
    for entry in key.entries(f"({to_entry_id(gap)}", count=1):
        origin, position = codec.origin(entry.fields), to_position(entry.id)
        if origin is None or origin[0] != token:
            return
        if OutboxEvent.objects.using(alias).filter(id=origin[1], first_position__lte=position):
            return
        unsent = unsent_rows(alias, cursor.stream).filter(id__lt=origin[1])
        yield from (row_id for row_id, _ in paging.each(unsent, "id"))
        later = sent_rows(alias, cursor.stream, cursor.partition).filter(position__gt=position)
        yield from (row_id for _, row_id in paging.each(later, "position") if row_id < origin[1])


def _in_first_order(rows: Iterable[tuple[int, int, int]]) -> Iterator[tuple[int, int, int]]:
    """If half of a resend is lost again, that half was lost further on than the rest."""
    earliest = {(first, row_id): at for at, first, row_id in sorted(rows, reverse=True)}
    reached = 0
    for (first, row_id), at in sorted(earliest.items()):
        reached = max(reached, at)
        yield reached, first, row_id


def find(
    alias: str, token: str, cursor: PartitionCursor, key: StreamKey, after: int, removed: Removed
) -> Sequence[Missing]:
    rows = list(_still_in_place(alias, cursor, key, after, removed))
    # Read last: the relay sets the flag before it moves the rows that were just looked for.
    cursor.refresh_from_db(using=alias, fields=["has_displaced"])
    # After a plain flush there is neither, and the resend itself comes in order.
    is_moving = cursor.has_displaced or any(row[0] > cursor.acked_through for row in rows)
    moved = chain(moved_rows(alias, cursor) if is_moving else (), displaced_rows(cursor, after))
    rows += [row for row in moved if after < row[0] <= removed.through]
    rows = list(_in_first_order(rows))
    for gap in sorted(at for at in {removed.head - 1, removed.through} if at > after):
        ids = _before_unrecorded(alias, token, cursor, key, gap)
        rows += [(gap, _NEVER_SENT, row_id) for row_id in ids]
    found = (Missing(max(at, removed.head - 1), first, id_, alias) for at, first, id_ in rows)
    return list({one.row_id: one for one in sorted(found, reverse=True)}.values())


def end_of_hidden(cursor: PartitionCursor, key: StreamKey, after: int) -> int:
    """How far the relay has finished with rows that no later entry on this key may lead to."""
    if after >= cursor.acked_through:
        return 0
    state = key.inspect()
    has_lost_its_end = not state.length or to_position(state.last_id) < cursor.acked_through
    # Ours would pass another producer's entries. Then the next append or the audit finds the gap.
    if has_lost_its_end and all(codec.origin(e.fields) for e in key.each(to_entry_id(after))):
        return cursor.acked_through
    return earlier_layouts_end(cursor)
