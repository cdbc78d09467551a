"""The JSON Schema of a tracked row's events."""

from typing import Any

from django.db import models

from streams_app.tracking.fitting import OMITTED
from streams_app.tracking.tracker import Tracker
from streams_app.tracking.values import is_converted, source_of

_SCHEMAS: dict[Any, dict[str, Any]] = {
    models.BooleanField: {"type": "boolean"},
    models.IntegerField: {"type": "integer"},
    models.FloatField: {"type": ["number", "string"]},  # "NaN" or "Infinity".
    models.DecimalField: {"type": "string", "format": "decimal"},
    models.DateTimeField: {"type": "string", "format": "date-time"},
    models.DateField: {"type": "string", "format": "date"},
    models.DurationField: {"type": "string", "format": "duration"},
    models.UUIDField: {"type": "string", "format": "uuid"},
    models.BinaryField: {"type": "string", "format": "byte"},
    (
        models.CharField,
        models.TextField,
        models.TimeField,
        models.FileField,
        models.FilePathField,
        models.GenericIPAddressField,
    ): {"type": "string"},
}


def _value_schema(field: Any) -> dict[str, Any]:
    """Empty, and so anything, for JSON and for other packages' fields."""
    if field.many_to_many:
        return {"type": "array", "items": _value_schema(field.related_model._meta.pk)}
    source = None if is_converted(field) else source_of(field)
    schema = next((dict(own) for kind, own in _SCHEMAS.items() if isinstance(source, kind)), {})
    if schema and (field.null or field.generated):
        kinds = schema["type"]
        schema["type"] = [*([kinds] if isinstance(kinds, str) else kinds), "null"]
    return schema


def row_schema(tracker: Tracker) -> dict[str, Any]:
    """No field is required, since one that is too large is left out."""
    properties = {name: _value_schema(field) for name, field in tracker.fields.items()}
    properties[OMITTED] = {"type": "array", "items": {"type": "string"}}
    return {"type": "object", "properties": properties}
