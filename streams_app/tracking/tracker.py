"""Turn a tracked model's rows, before and after a write, into events."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from django.core.exceptions import FieldDoesNotExist, ImproperlyConfigured, ValidationError
from django.db import connections
from django.db.models import ManyToManyField, Model, QuerySet

from streams_app.core import codec
from streams_app.core.codec import Message
from streams_app.core.declarations import StreamOptions
from streams_app.core.text import suggest
from streams_app.errors import InvalidEvent
from streams_app.outbox.write import new_message

Condition = Mapping[str, Any] | Callable[[dict[str, Any]], object]
CHUNK = 500


class Row(NamedTuple):
    key: Any
    values: dict[str, Any]


def chunks(values: Sequence[Any], size: int = CHUNK) -> Iterator[Sequence[Any]]:
    return (values[start : start + size] for start in range(0, len(values), size))


def all_rows(model: type[Model], alias: str) -> QuerySet[Any]:
    """Past every manager: even the base manager may hide rows or add joins."""
    return QuerySet(model, using=alias).order_by()


def _plain(field: Any, value: Any) -> Any:
    if value is None or isinstance(value, str | int | float | dict | list):
        return value
    if isinstance(value, bytes | memoryview):
        return codec.plain_binary(value)
    try:
        return codec.plain_value(value)
    except TypeError:
        # A custom field's own type: publish what the field would store.
        stored = field.get_prep_value(value)
        return stored if isinstance(stored, str | int | float) else str(value)


def _differs(old: Any, new: Any) -> bool:
    """Stricter than `!=`, to which a JSON `true` equals 1."""
    if type(old) is not type(new):
        return True
    if isinstance(old, dict):
        return old.keys() != new.keys() or any(_differs(old[name], new[name]) for name in old)
    if isinstance(old, list):
        return len(old) != len(new) or any(map(_differs, old, new))
    return bool(old != new)


@dataclass(frozen=True, eq=False)
class Tracker:
    stream: StreamOptions
    model: type[Model]
    field_names: tuple[str, ...]
    key_name: str
    transitions: Mapping[str, Condition]
    bulk: bool

    def __str__(self) -> str:
        return f"Stream({self.stream.name!r}).track({self.model._meta.label})"

    def _field(self, name: str) -> Any:
        meta = self.model._meta
        if name == "pk":
            return meta.pk
        own: list[Any] = [*meta.concrete_fields, *meta.many_to_many]
        try:
            field = meta.get_field(name)
        except FieldDoesNotExist:
            hint = suggest(name, [field.name for field in own])
            raise ImproperlyConfigured(f"{self} names an unknown field {name!r}.{hint}") from None
        if not field.concrete and not isinstance(field, ManyToManyField):
            raise ImproperlyConfigured(f"{self}: {name!r} is not stored by this model.")
        return field

    @cached_property
    def fields(self) -> dict[str, Any]:
        return {name: self._field(name) for name in self.field_names}

    @cached_property
    def key_field(self) -> Any:
        field = self._field(self.key_name)
        if field.many_to_many:
            raise ImproperlyConfigured(f"{self}: the key cannot be a many-to-many field.")
        return field

    @cached_property
    def many_to_many(self) -> dict[str, Any]:
        return {name: field for name, field in self.fields.items() if field.many_to_many}

    @cached_property
    def conditions(self) -> dict[str, Callable[[dict[str, Any]], object]]:
        return {
            event_type: condition if callable(condition) else self._equals(event_type, condition)
            for event_type, condition in self.transitions.items()
        }

    def _equals(self, event_type: str, values: Mapping[str, Any]) -> Callable[[Any], bool]:
        expected = {}
        for name, value in values.items():
            if name not in self.fields:
                raise ImproperlyConfigured(
                    f"{self}: transition {event_type!r} tests {name!r}, which is not in fields."
                    + suggest(name, self.fields)
                )
            field = self.fields[name]
            try:
                as_stored = getattr(field, "output_field", field).to_python
                expected[name] = (
                    value if field.many_to_many else as_stored(getattr(value, "pk", value))
                )
            except ValidationError as error:
                message = f"{self}: transition {event_type!r}: {error.messages[0]}"
                raise ImproperlyConfigured(message) from None
        return lambda row: all(row[name] == value for name, value in expected.items())

    def problem(self) -> str | None:
        try:
            _ = self.fields, self.key_field, self.conditions
        except ImproperlyConfigured as error:
            return str(error)
        return None

    @cached_property
    def _watched_names(self) -> set[str] | None:
        if any(field.generated for field in self.fields.values()):
            return None
        keys = [field for field in self.model._meta.concrete_fields if field.primary_key]
        watched = [*self.fields.values(), *keys, *self.model._meta.pk_fields]  # type: ignore[attr-defined]
        return {"pk", *(name for field in watched for name in (field.name, field.attname))}

    def affected_by(self, written: Any) -> bool:
        """Whether writing only these fields can change a tracked one."""
        return self._watched_names is None or not self._watched_names.isdisjoint(written)

    def read(self, alias: str, lookup: str, values: Sequence[Any], *, lock: bool) -> dict[Any, Row]:
        """The rows as the database holds them, by primary key."""
        names = [name for name in self.fields if name not in self.many_to_many]
        columns = list(dict.fromkeys(["pk", self.key_name, *names]))
        places = [(name, columns.index(name)) for name in names]
        key_place = columns.index(self.key_name)
        query = all_rows(self.model, alias).order_by("pk")
        if lock:
            no_key = connections[alias].features.has_select_for_no_key_update
            query = query.select_for_update(no_key=no_key)
        rows: dict[Any, Row] = {}
        for chunk in chunks(values):
            found = {
                row[0]: Row(row[key_place], {name: row[place] for name, place in places})
                for row in query.filter(**{f"{lookup}__in": chunk}).values_list(*columns)
            }
            for name, field in self.many_to_many.items() if found else ():
                self._read_members(alias, name, field, found)
            rows.update(found)
        return rows

    def _read_members(self, alias: str, name: str, field: Any, rows: dict[Any, Row]) -> None:
        for row in rows.values():
            row.values[name] = []
        owners = all_rows(self.model, alias).filter(pk__in=list(rows))
        pairs = [pair for pair in owners.values_list("pk", field.name) if pair[1] is not None]
        for pk, member in sorted(pairs):
            rows[pk].values[name].append(member)

    def type_of(self, change: str) -> str:
        return f"{self.model._meta.model_name}.{change}"

    def data_of(self, row: Row) -> dict[str, Any]:
        return {name: _plain(self.fields[name], value) for name, value in row.values.items()}

    def key_of(self, pk: Any, value: Any) -> str:
        key = pk if value is None or not str(value).strip() else value
        if isinstance(key, tuple):
            return ":".join(map(str, key))
        return str(_plain(self.key_field, key))

    def messages(self, pk: Any, before: Row | None, after: Row | None) -> list[Message]:
        row = after or before
        if row is None:
            return []
        previous = None
        if before and after:
            changed = [n for n, value in after.values.items() if _differs(before.values[n], value)]
            if not changed:
                return []
            previous = {name: _plain(self.fields[name], before.values[name]) for name in changed}
        change = "deleted" if after is None else "created" if before is None else "updated"
        types = [self.type_of(change)]
        if after:
            types += [
                event_type
                for event_type, holds in self.conditions.items()
                if holds(after.values) and not (before and holds(before.values))
            ]
        data, key = self.data_of(row), self.key_of(pk, row.key)
        try:
            return [
                new_message(t, data, key=key, previous=previous, generate_from_key=True)
                for t in types
            ]
        except InvalidEvent as error:
            raise InvalidEvent(f"{self} cannot publish the row with pk={pk!r}: {error}") from None
