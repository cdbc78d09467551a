"""A column's values: read them, compare them and give them a JSON form. None of this may raise."""

import base64
import json
import math
from decimal import Decimal
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper as Connection
from django.db.models import ExpressionWrapper, Field
from django.db.models.expressions import Col

from streams_app.core.jsontext import plain_binary, plain_value

SIMPLE = frozenset({str, int, bool, type(None)})
"""JSON has these as they are, and `!=` tells whether two of one type differ."""


def plain(value: Any) -> Any:
    if type(value) in SIMPLE or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)  # "NaN" or "Infinity".
    if isinstance(value, dict):
        return {name if isinstance(name, str) else str(name): plain(v) for name, v in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, bytes | memoryview):
        return plain_binary(value)
    try:
        return plain(plain_value(value))
    except (TypeError, ValueError):
        return str(value)


def differs(old: Any, new: Any) -> bool:
    """Stricter than `!=`, to which a JSON `true` equals 1, and NaN differs from itself."""
    if type(old) is not type(new):
        return True
    if type(old) in SIMPLE:
        return bool(old != new)
    if isinstance(old, dict):
        return old.keys() != new.keys() or any(differs(old[name], new[name]) for name in old)
    if isinstance(old, list):
        return len(old) != len(new) or any(map(differs, old, new))
    if isinstance(old, float | Decimal) and math.isnan(old):
        return not math.isnan(new)
    try:
        return not old == new  # noqa: SIM201
    except Exception:  # Such as an array, whose comparison has no truth value.
        return True


def _is_djangos(thing: object) -> bool:
    return getattr(thing, "__module__", "django.").startswith("django.")


def source_of(field: Any) -> Any:
    """The field whose kind of values this one's column holds."""
    if field.generated:
        return field.output_field
    return source_of(field.target_field) if field.remote_field and field.concrete else field


def is_converted(field: Any) -> bool:
    """Whether someone's own code turns the column's value into another, as by decrypting it."""
    if field.many_to_many:
        return False
    source = source_of(field)
    methods = (getattr(source, "from_db_value", None), source.get_db_converters)
    inner = getattr(source, "base_field", None)
    return not all(map(_is_djangos, methods)) or (inner is not None and is_converted(inner))


class _Unconverted(Field):  # type: ignore[type-arg]
    def __init__(self, internal_type: str) -> None:
        super().__init__()
        self.internal_type = internal_type

    def get_internal_type(self) -> str:
        return self.internal_type


class Converted:
    """Such a column is read as it is, and its field's conversion is applied here."""

    def __init__(self, field: Any) -> None:
        self.field = source_of(field)
        self.is_json = self.field.get_internal_type() == "JSONField"

    def select(self, expression: Any) -> Any:
        return ExpressionWrapper(expression, _Unconverted(self.field.get_internal_type()))

    def published(self, raw: Any) -> Any:
        return plain(json.loads(raw) if self.is_json and isinstance(raw, str) else raw)

    def raw_of(self, published: Any, like: Any) -> Any:
        """The reverse of `published`, given another raw value of the column."""
        if isinstance(like, bytes | memoryview) and isinstance(published, str):
            return base64.b64decode(published)
        return json.dumps(published) if self.is_json and published is not None else published

    def python(self, raw: Any, connection: Connection) -> Any:
        value, column = raw, Col("", self.field)
        try:
            for convert in self.field.get_db_converters(connection):
                value = convert(value, column, connection)
        except Exception:  # Encrypted under a lost key, say. The row can still be written.
            return raw
        return value

    def is_stable(self, raw: Any, connection: Connection) -> bool:
        """False if the same value is stored differently each time, as ciphertext is."""
        value = self.python(raw, connection)
        try:
            first, second = (self.field.get_db_prep_save(value, connection) for _ in range(2))
        except Exception:
            return False
        return str(first) == str(second)
