"""Which outbox rows are to be sent next, and in what order."""

import heapq
from bisect import bisect_right
from itertools import accumulate, islice
from typing import Any, NamedTuple

from streams_app.core.message import Stored
from streams_app.db.outbox import select_ready, still_scheduled
from streams_app.models import OutboxEvent

State = OutboxEvent.State
BATCH = 4000
LARGE_BYTES_PER_BATCH = 8 * 1024 * 1024


class ReadyRow(NamedTuple):
    id: int
    # Where it was first sent, if this is a resend; otherwise 0.
    first_position: int
    partitions: int
    message: Stored

    def as_sent(self) -> Stored:
        return self.message.resent(self.first_position) if self.first_position else self.message


def next_batch(alias: str, stream: str, token: str | None = None) -> tuple[list[ReadyRow], bool]:
    """Lost rows in first-sent order, or else new and due rows in publish order.

    The flag says whether more rows are waiting behind these.
    """
    by_state: dict[int, list[Any]] = {state: [] for state in State.values}
    selected = select_ready(alias, stream, BATCH, token)
    # Sorts by state, position and ID: SQL does not promise a subquery's order.
    selected.sort()
    for row in selected:
        by_state[row[0]].append(row)
    lost, unsent, due = by_state[State.LOST], by_state[State.UNSENT], by_state[State.SCHEDULED]
    rows = lost or unsent
    if due and not lost:
        rows = list(islice(heapq.merge(unsent, due, key=_ready_at), BATCH))
        allowed = still_scheduled(alias, [row[2] for row in due])
        rows = [row for row in rows if row[0] == State.UNSENT or row[2] in allowed]
    rows = _with_large_payloads(alias, rows)
    make = Stored._make
    batch = [ReadyRow(row[2], row[1] if lost else 0, row[3], make(row[4:13])) for row in rows]
    return batch, bool(batch) and (len(selected) > len(batch) or len(batch) == BATCH)


def _ready_at(row: Any) -> int:
    """By the database's clock: when a delayed event came due, or another was published."""
    return row[1] if row[0] == State.SCHEDULED else row[14]


def _with_large_payloads(alias: str, rows: list[Any]) -> list[Any]:
    """Fetch the payloads that the first query left out, and cut the batch where they fill it."""
    large = [index for index, row in enumerate(rows) if row[9] is None]
    if not large:
        return rows
    sizes = list(accumulate(rows[index][13] for index in large))
    fitting = min(bisect_right(sizes, LARGE_BYTES_PER_BATCH), 500)
    if fitting < len(large):
        rows, large = rows[: large[fitting]], large[:fitting]
    payloads = OutboxEvent.objects.using(alias).filter(id__in=[rows[i][2] for i in large])
    by_id = {
        row[0]: row[1:] for row in payloads.values_list("id", "data", "previous", "attributes")
    }
    for index in large:
        row, (data, previous, attributes) = rows[index], by_id[rows[index][2]]
        rows[index] = (*row[:9], data, previous, row[11], attributes or "", *row[13:])
    return rows
