"""Whether a group applied each key's events in the order in which they were first sent."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from django.db.models import Q

from streams_app.audit.ledger import Row
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.stored.columns import describing
from streams_app.consumer.stored.key_history import Sent
from streams_app.consumer.stored.transitions import rows_on
from streams_app.core.declarations import Group
from streams_app.db import paging
from streams_app.db.inbox import Processed
from streams_app.models import OutboxEvent, ProcessedEvent, StoredEvent

MOST_EXAMPLES = 20
NAMES = ("type", "key", "business_id", "event_id")
_INSERT = "INSERT INTO applied VALUES (?, ?, ?, ?, ?, ?, ?, ?)"


def example(delivery: Delivery) -> dict[str, str]:
    return {name: value for name, value in describing(delivery).items() if name in NAMES}


@dataclass
class OrderReport:
    checked: int = 0
    keys_out_of_order: int = 0
    examples: list[dict[str, str]] = field(default_factory=list)
    """For each of the first such keys, an event that was applied after a later one."""
    late_by_choice: int = 0
    not_covered: list[str] = field(default_factory=list)


class OrderCheck:
    """A key's events lie on many pages, so they are gathered and sorted in a temporary file."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._notes = sqlite3.connect("")
        self._notes.execute(
            "CREATE TABLE applied (alias, key, tenant, position, id, time, row_id, event_id)"
        )
        self._known = 0

    def close(self) -> None:
        self._notes.close()

    def add(self, alias: str, processed: Sequence[tuple[Row, Processed]]) -> None:
        self._known += len(processed)
        scope = self.group.stream.key_scope
        rows = [
            (alias, r.key_hash, scope(r.tenant or ""), r.first_position, *own[:2], r.id, r.event_id)
            for r, own in processed
            if own.attempt and self.group.options.ordered
        ]
        self._notes.executemany(_INSERT, rows)

    def add_from_redis(self, processed: Sequence[tuple[Delivery, Sent, Processed]]) -> None:
        """With no row to look up later, each is described now."""
        self._known += len(processed)
        rows = [
            ("", *sent.key, sent.position, *row[:2], json.dumps(example(delivery)), sent.event_id)
            for delivery, sent, row in processed
            if row.attempt and self.group.options.ordered
        ]
        self._notes.executemany(_INSERT, rows)

    def _late(self) -> Iterator[tuple[tuple[str, int, str], Any, str]]:
        """The key, outbox row and ID of each event that was applied after a later one."""
        newest_first = (
            "SELECT * FROM applied ORDER BY alias, key, tenant, position DESC, row_id DESC"
        )
        for key, events in groupby(self._notes.execute(newest_first), lambda row: row[:3]):
            first: tuple[int, int] | None = None  # Of the later ones, the first to be applied.
            for *_, dedup_id, time, row_id, event_id in events:
                if first is None or dedup_id < first[0]:
                    first = (dedup_id, time)
                elif time != first[1]:  # Otherwise they were in one batch.
                    yield key, row_id, event_id

    def _chosen(self) -> set[str]:
        """What operators let come late. Release 0.2.0 did not record which replays those were."""
        stream, name = self.group.stored_as
        rows = rows_on(self.group.options.using).filter(stream=stream, group=name)
        unknown = Q(may_be_late=None, unless_overtaken=None, first_dead_at__isnull=False)
        chosen = rows.filter(Q(may_be_late=True) | unknown).exclude(state=StoredEvent.State.DEAD)
        return {event_id for _, _, event_id in paging.each(chosen, "id", "event_id")}

    def report(self, dedup_rows: int) -> OrderReport:
        """`dedup_rows` is how many the group had before its outboxes were read."""
        if not self.group.options.ordered:
            return OrderReport(not_covered=["any event, since the group has ordered=False"])
        (checked,) = self._notes.execute("SELECT count(*) FROM applied").fetchone()
        report, chosen, last_key = OrderReport(checked), self._chosen(), None
        for key, row_id, event_id in self._late():
            if event_id in chosen:
                report.late_by_choice += 1
            elif key != last_key:
                report.keys_out_of_order, last_key = report.keys_out_of_order + 1, key
                if len(report.examples) < MOST_EXAMPLES:
                    report.examples += _described(key[0], row_id)
        if (others := dedup_rows - self._known) > 0:
            why = "pruned, trimmed or erased"
            report.not_covered.append(
                f"{others:,} applied that neither an outbox here nor Redis has ({why})"
            )
        return report


def _described(alias: str, row: Any) -> Iterable[Any]:
    return (
        OutboxEvent.objects.using(alias).filter(id=row).values(*NAMES)
        if alias
        else [json.loads(row)]
    )


def count_dedup_rows(group: Group) -> int:
    stream, name = group.stored_as
    rows = ProcessedEvent.objects.using(group.options.using).filter(stream=stream)
    kinds = (rows.filter(generated_id__in=[kind]) for kind in (False, True))
    windows = (window for kind in kinds for window in paging.windows(kind, "processed_at"))
    return sum(window.filter(group=name).count() for window in windows)
