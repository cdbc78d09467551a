"""Compare each tracked row with its last event, which finds the writes that no hook saw."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.db import connections, router, transaction
from django.db.models import AutoField
from django.db.models.lookups import Exact

from streams_app.conf import get_settings
from streams_app.core import clock, context, headers
from streams_app.core.chunks import CHUNK
from streams_app.core.hashing import hash64
from streams_app.core.jsontext import canonical_json
from streams_app.db import paging
from streams_app.db.transactions import take_write_lock
from streams_app.models import OutboxEvent
from streams_app.models.fields import TENANT
from streams_app.outbox import write
from streams_app.tracking.fitting import row_message
from streams_app.tracking.keys import key_text
from streams_app.tracking.rows import all_rows, in_key_order
from streams_app.tracking.tracker import Row, Tracker
from streams_app.tracking.values import is_converted, source_of

MOST_EXAMPLES = 20
DIFFERENCES = ("changed", "inserted", "deleted")


@dataclass
class ModelAudit:
    tracker: Tracker
    counts: Counter[str] = field(default_factory=Counter)
    """Of `same`, `without_event` and each of the `DIFFERENCES`."""
    examples: list[dict[str, str]] = field(default_factory=list)
    problem: str = ""

    def note(self, verdict: str, key: str) -> None:
        self.counts[verdict] += 1
        if verdict in DIFFERENCES and len(self.examples) < MOST_EXAMPLES:
            self.examples.append({"key": key, "difference": verdict})


class _Name(NamedTuple):
    """What tells one row's events from another's."""

    key: str
    unique: str


class _Last(NamedTuple):
    id: int
    is_deleted: bool
    data: dict[str, Any]
    was_created_lately: bool


class _Comparison:
    def __init__(self, tracker: Tracker, unique_field: str | None, repairs: bool) -> None:
        self.tracker = tracker
        self.unique_field = unique_field
        self.repairs = repairs
        self.result = ModelAudit(tracker)
        self.alias = router.db_for_write(tracker.model)
        self.outbox = OutboxEvent.objects.using(self.alias)
        if tracker.stream.keys_per_tenant:
            tenant = context.current().headers.get(headers.TENANT, "")
            self.outbox = self.outbox.filter(Exact(TENANT, tenant))
        self.types = {tracker.type_of(c): c for c in ("created", "updated", "deleted", "snapshot")}
        self._lately = clock.to_datetime(clock.ago(get_settings().keep_outbox / 2))
        self._events_are_owed = False
        """From the first row with a recent `created` event on, if IDs are given out in order."""

    def _name(self, key: str, data: dict[str, Any]) -> _Name:
        return _Name(key, str(data.get(self.unique_field)) if self.unique_field else "")

    def _last_events(self, names: Collection[_Name]) -> dict[_Name, _Last]:
        rows = self.outbox.filter(key_hash__in={hash64(name.key) for name in names}).order_by("id")
        found: dict[_Name, _Last] = {}
        columns = rows.values_list("id", "stream", "type", "key", "data", "created_at")
        for row_id, stream, event_type, key, text, time in columns.iterator(CHUNK):
            if stream != self.tracker.stream.name or not (change := self.types.get(event_type)):
                continue
            data = json.loads(text)
            if isinstance(data, dict) and (name := self._name(key, data)) in names:
                is_new = name in found and found[name].was_created_lately
                is_new |= change == "created" and time > self._lately
                found[name] = _Last(row_id, change == "deleted", data, is_new)
        return found

    def _as_told(self, data: dict[str, Any], row: Row) -> Row:
        """The row as this event's data has it."""
        tracker, told = self.tracker, Row(row.key, dict(row.values), dict(row.raw))
        for name in data.keys() & row.values.keys():
            field, value = tracker.fields[name], data[name]
            if canonical_json(value) == canonical_json(tracker.published(row, name)):
                continue
            told.values[name] = value
            with suppress(ValidationError, TypeError, ValueError):
                if column := tracker.converted.get(name):
                    told.raw[name] = column.raw_of(value, row.raw[name])
                    told.values[name] = column.python(told.raw[name], connections[self.alias])
                elif not field.many_to_many:
                    told.values[name] = source_of(field).to_python(value)
        return told

    def _judge(
        self, pks: Sequence[Any], *, lock: bool
    ) -> Iterator[tuple[Any, str, Row | None, Row]]:
        """Each row's primary key and verdict, with what its events say of it and what it is."""
        rows = self.tracker.read(self.alias, "pk", pks, lock=lock)
        names = {pk: self._name(row.key, self.tracker.data_of(row)) for pk, row in rows.items()}
        events = self._last_events(set(names.values()))
        ids_rise = isinstance(self.tracker.model._meta.pk, AutoField)
        for pk, row in rows.items():
            last = events.get(names[pk])
            if last is None or last.is_deleted:
                is_new = last is not None or (self._events_are_owed and not self._was_erased(row))
                yield pk, "inserted" if is_new else "without_event", None, row
            else:
                self._events_are_owed |= last.was_created_lately and ids_rise
                told = self._as_told(last.data, row)
                yield pk, "changed" if self.tracker.changed(told, row) else "same", told, row

    def _was_erased(self, row: Row) -> bool:
        states = self.outbox.filter(key_hash=hash64(row.key)).values_list("state", flat=True)
        return OutboxEvent.State.ERASED in states

    def compare_rows(self, progress: Callable[[int], object]) -> None:
        rest = pks = in_key_order(all_rows(self.tracker.model, self.alias)).values_list(
            "pk", flat=True
        )
        while page := list(rest[:CHUNK]):
            doubtful = []
            for pk, verdict, _, row in self._judge(page, lock=False):
                if verdict in DIFFERENCES:
                    doubtful.append(pk)
                else:
                    self.result.note(verdict, row.key)
            if doubtful:
                self._confirm(doubtful)
            progress(len(page))
            rest = pks.filter(pk__gt=page[-1])

    def _confirm(self, pks: Sequence[Any]) -> None:
        """Under the rows' locks, no write can come between a row and its events."""
        with transaction.atomic(using=self.alias):
            take_write_lock(connections[self.alias])
            for _, verdict, before, after in list(self._judge(pks, lock=True)):
                self.result.note(verdict, after.key)
                if self.repairs and verdict in DIFFERENCES:
                    write.insert(
                        self.alias, self.tracker.stream, self.tracker.messages(before, after)
                    )

    def _without_rows(self, events: dict[_Name, int], column: str) -> dict[_Name, _Last]:
        values = {name: name.unique if self.unique_field else name.key for name in events}
        rows = all_rows(self.tracker.model, self.alias).filter(**{f"{column}__in": values.values()})
        present = {key_text(value) for value in rows.values_list(column, flat=True)}
        # Read after the rows, so that a deletion which has just committed has its event.
        last = self._last_events({name for name, value in values.items() if value not in present})
        return {
            name: one for name, one in last.items() if one.id == events[name] and not one.is_deleted
        }

    def find_deleted(self) -> None:
        tracker, column = self.tracker, self.unique_field or self.tracker.key_name
        identifying = tracker.fields.get(column, tracker.key.field)
        # Otherwise a deleted row looks like one whose key has changed, or is its primary key.
        is_pk = identifying is tracker.model._meta.pk and identifying.concrete
        is_followed = is_pk or (column in tracker.fields and not identifying.null)
        if not is_followed or column in tracker.no_previous or is_converted(identifying):
            return
        gone, renamed = dict[_Name, _Last](), set[str]()
        for window in paging.windows(self.outbox.all(), "id"):
            ours = window.filter(stream=tracker.stream.name, type__in=self.types)
            for page in paging.pages(ours, "id", "key", "data", "previous", size=CHUNK):
                events = {}
                for row_id, _, key, data, previous in page:
                    if isinstance(parsed := json.loads(data), dict) and (is_pk or column in parsed):
                        events[self._name(key, parsed)] = row_id
                    if previous and column in (old := json.loads(previous)):
                        renamed.add(str(old[column]))
                gone |= self._without_rows(events, column)
        for name, last in gone.items():
            if (name.unique or name.key) not in renamed:
                self.result.note("deleted", name.key)
                if self.repairs:
                    message = row_message(tracker.type_of("deleted"), name.key, last.data)
                    write.insert(self.alias, tracker.stream, [message])


def audit_model(
    tracker: Tracker, *, repairs: bool, progress: Callable[[int], object]
) -> ModelAudit:
    unique = [
        n for n, f in tracker.fields.items() if f.unique and not f.null and not f.many_to_many
    ]
    key_is_unique = tracker.key.is_unique
    if not key_is_unique and not unique:
        return ModelAudit(tracker, problem="Its rows share keys, and it tracks no unique field.")
    comparison = _Comparison(tracker, None if key_is_unique else unique[0], repairs)
    comparison.compare_rows(progress)
    comparison.find_deleted()
    return comparison.result
