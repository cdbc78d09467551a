"""Payloads as operators see them."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from streams_app.core import codec
from streams_app.core.declarations import registry
from streams_app.core.entries import Entry
from streams_app.core.jsontext import canonical_json
from streams_app.core.masking import Secrets, mask
from streams_app.core.message import Message
from streams_app.core.text import first_line
from streams_app.errors import InvalidEvent
from streams_app.models import StoredEvent

_LONGEST_INDENTED = 100_000
"""Indenting more is slow, and can make it too large for a form."""


def read(stream: str, entry: Entry) -> Message | None:
    """The entry's message, if all of it is sound."""
    try:
        message = codec.decode(registry.options_of(stream), entry)
        message.to_event(stream)
        canonical_json(json.loads(message.data))
    except InvalidEvent:
        return None
    return message


def content(stream: str, entry: Entry) -> Any:
    """An event's data, or else all the fields of an entry that is not an event."""
    message = read(stream, entry)
    return json.loads(message.data) if message else codec.raw_fields(entry.fields)


def previous(stream: str, entry: Entry) -> Any:
    message = read(stream, entry)
    return json.loads(message.previous) if message and message.previous else None


def context_record(message: Message, reveal: Callable[[Any], Any]) -> dict[str, Any]:
    """For the commands' JSON."""
    event = message.to_event("", data=None)
    names = ("source", "version", "correlation_id", "causation_id")
    return {name: getattr(event, name) for name in names} | {"headers": reveal(dict(event.headers))}


def secrets_of(stream: str, entry: Entry) -> Secrets:
    return codec.secrets_of(registry.options_of(stream), entry)


def error_line(row: StoredEvent) -> str:
    """Masked again, since an earlier release or other settings may have stored it."""
    return first_line(mask(row.error, row.secrets())) if row.error else ""


class Errors(NamedTuple):
    error: str
    traceback: str
    history: list[dict[str, Any]]


def errors(row: StoredEvent) -> Errors:
    """Masked, as in `error_line`."""
    known = row.secrets()
    history = [note | {"text": mask(note["text"], known)} for note in row.attempt_history()]
    return Errors(mask(row.error, known), mask(row.traceback, known), history)


def as_text(value: Any, indent: int | None = 2) -> str:
    """JSON in which letters stay letters, and anything invisible is escaped."""
    text = json.dumps(value, ensure_ascii=False)
    if indent and len(text) <= _LONGEST_INDENTED:
        text = json.dumps(value, indent=indent, ensure_ascii=False)
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c == "\n" or c.isprintable() else json.dumps(c)[1:-1] for c in text)
