"""Compare each tracked row with its last event, which finds the writes that no hook saw."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.db import connections, router, transaction
from django.db.models import AutoField

from streams_app.conf import get_settings
from streams_app.core import clock, codec
from streams_app.core.hashing import hash64
from streams_app.db import paging
from streams_app.db.transactions import take_write_lock
from streams_app.models import OutboxEvent
from streams_app.outbox import write
from streams_app.tracking.tracker import CHUNK, Row, Tracker, all_rows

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
        self.types = {tracker.type_of(c): c for c in ("created", "updated", "deleted")}
        self._lately = clock.to_datetime(clock.ago(get_settings().keep_outbox / 2))
        self._events_are_owed = False
        """From the first row with a recent `created` event on, if IDs are given out in order."""

    def _name(self, key: str, data: dict[str, Any]) -> _Name:
        return _Name(key, str(data.get(self.unique_field)) if self.unique_field else "")

    def _published_form(self, pk: Any, row: Row) -> tuple[_Name, dict[str, Any]]:
        data = json.loads(codec.encode_json(self.tracker.data_of(row)))
        return self._name(self.tracker.key_of(pk, row.key), data), data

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

    def _as_row(self, data: dict[str, Any], like: Row) -> Row:
        """With the event's value for each field in `data`, as Python has it."""
        values = dict(like.values)
        for name in data.keys() & self.tracker.fields.keys():
            column = self.tracker.fields[name]
            try:
                convert = getattr(column, "output_field", column).to_python
                values[name] = data[name] if column.many_to_many else convert(data[name])
            except ValidationError:
                values[name] = data[name]
        return Row(like.key, values)

    def _judge(
        self, pks: Sequence[Any], *, lock: bool
    ) -> Iterator[tuple[Any, str, str, Row | None, Row]]:
        """Each row's key and verdict, with what its events say of it and what it is."""
        rows = self.tracker.read(self.alias, "pk", pks, lock=lock)
        forms = {pk: self._published_form(pk, row) for pk, row in rows.items()}
        events = self._last_events({name for name, _ in forms.values()})
        for pk, (name, data) in forms.items():
            last = events.get(name)
            if last is None or last.is_deleted:
                is_new = last is not None or self._events_are_owed
                yield pk, name.key, "inserted" if is_new else "without_event", None, rows[pk]
                continue
            self._events_are_owed |= last.was_created_lately and isinstance(
                self.tracker.model._meta.pk, AutoField
            )
            old = {
                n: v
                for n, v in last.data.items()
                if n in data and codec.canonical_json(v) != codec.canonical_json(data[n])
            }
            yield pk, name.key, "changed" if old else "same", self._as_row(old, rows[pk]), rows[pk]

    def compare_rows(self, progress: Callable[[int], object]) -> None:
        rest = pks = (
            all_rows(self.tracker.model, self.alias).order_by("pk").values_list("pk", flat=True)
        )
        while page := list(rest[:CHUNK]):
            doubtful = []
            for pk, key, verdict, _, _ in self._judge(page, lock=False):
                if verdict in DIFFERENCES:
                    doubtful.append(pk)
                else:
                    self.result.note(verdict, key)
            if doubtful:
                self._confirm(doubtful)
            progress(len(page))
            rest = pks.filter(pk__gt=page[-1])

    def _confirm(self, pks: Sequence[Any]) -> None:
        """Under the rows' locks, no write can come between a row and its events."""
        with transaction.atomic(using=self.alias):
            take_write_lock(connections[self.alias])
            for pk, key, verdict, before, after in list(self._judge(pks, lock=True)):
                self.result.note(verdict, key)
                if self.repairs and verdict in DIFFERENCES:
                    write.insert(
                        self.alias, self.tracker.stream, self.tracker.messages(pk, before, after)
                    )

    def _without_rows(self, events: dict[_Name, int], column: str) -> dict[_Name, _Last]:
        values = {name: name.unique if self.unique_field else name.key for name in events}
        rows = all_rows(self.tracker.model, self.alias).filter(**{f"{column}__in": values.values()})
        present = {
            self.tracker.key_of(value, value) for value in rows.values_list(column, flat=True)
        }
        # Read after the rows, so that a deletion which has just committed has its event.
        last = self._last_events({name for name, value in values.items() if value not in present})
        return {
            name: one for name, one in last.items() if one.id == events[name] and not one.is_deleted
        }

    def find_deleted(self) -> None:
        tracker, column = self.tracker, self.unique_field or self.tracker.key_name
        identifying = tracker.fields.get(column, tracker.key_field)
        # Otherwise a deleted row looks like one whose key has changed, or is its primary key.
        is_pk = identifying is tracker.model._meta.pk and identifying.concrete
        if not is_pk and (column not in tracker.fields or identifying.null):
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
                    message = write.new_message(
                        tracker.type_of("deleted"), last.data, key=name.key, generate_from_key=True
                    )
                    write.insert(self.alias, tracker.stream, [message])


def audit_model(
    tracker: Tracker, *, repairs: bool, progress: Callable[[int], object]
) -> ModelAudit:
    unique = [
        n for n, f in tracker.fields.items() if f.unique and not f.null and not f.many_to_many
    ]
    key_is_unique = tracker.key_name == "pk" or tracker.key_field.unique
    if not key_is_unique and not unique:
        return ModelAudit(tracker, problem="Its rows share keys, and it tracks no unique field.")
    comparison = _Comparison(tracker, None if key_is_unique else unique[0], repairs)
    comparison.compare_rows(progress)
    comparison.find_deleted()
    return comparison.result
