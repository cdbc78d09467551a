"""Payloads as operators see and edit them, with sensitive values hidden."""

import json
from collections.abc import Callable
from typing import Any

from django.utils.translation import gettext as _

from streams_app.core import codec
from streams_app.core.declarations import registry
from streams_app.core.entries import Entry, Fields
from streams_app.core.jsontext import canonical_json, encode_json
from streams_app.core.message import Message
from streams_app.core.text import MASK, mask
from streams_app.errors import InvalidEvent, Refused
from streams_app.models import FailedEvent


def read(stream: str, entry: Entry) -> Message | None:
    """The entry's message, if all of it is sound."""
    try:
        message = codec.decode(registry.options_of(stream), entry)
        message.to_event(stream)
        canonical_json(json.loads(message.data))
    except InvalidEvent:
        return None
    return message


def raw_fields(fields: Fields) -> dict[str, str]:
    parts = [part.decode(errors="surrogateescape") for part in fields]
    named: dict[str, str] = {}
    for place, (name, value) in enumerate(zip(parts[::2], parts[1::2], strict=True), 1):
        named[f"{name} (field {place})" if name in named else name] = value
    return named


def content(stream: str, entry: Entry) -> Any:
    """An event's data, or else all the fields of an entry that is not an event."""
    message = read(stream, entry)
    return json.loads(message.data) if message else raw_fields(entry.fields)


def previous(stream: str, entry: Entry) -> Any:
    message = read(stream, entry)
    return json.loads(message.previous) if message and message.previous else None


def context_record(message: Message, reveal: Callable[[Any], Any]) -> dict[str, Any]:
    """For the commands' JSON."""
    event = message.to_event("", data=None)
    names = ("source", "version", "correlation_id", "causation_id")
    return {name: getattr(event, name) for name in names} | {"headers": reveal(event.headers)}


def error_of(row: FailedEvent) -> str:
    return row.error


def as_text(value: Any, indent: int | None = 2) -> str:
    """JSON in which letters stay letters, and anything invisible is escaped."""
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c == "\n" or c.isprintable() else json.dumps(c)[1:-1] for c in text)


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, value in pairs:
        if name in named:
            raise ValueError(_("the name %(name)r appears twice") % {"name": name})
        named[name] = value
    return named


def _unmask(edited: Any, original: Any, shown: Any) -> Any:
    """Put back the hidden values that the operator left as they were."""
    if json.dumps(edited) == json.dumps(shown):
        return original
    if isinstance(edited, dict):
        known = shown if isinstance(shown, dict) else {}
        return {
            name: _unmask(item, original[name], known[name])
            if name in known
            else _unmask(item, None, None)
            for name, item in edited.items()
        }
    if isinstance(edited, list):
        if isinstance(shown, list) and len(shown) == len(edited) and not _moved(edited, shown):
            return list(map(_unmask, edited, original, shown))
        return [_unmask(item, None, None) for item in edited]
    if isinstance(edited, str) and MASK in edited:
        raise Refused(_("A hidden value was moved or changed around. Type its real value instead."))
    return edited


def _moved(edited: list[Any], shown: list[Any]) -> bool:
    texts = {json.dumps(item) for item in shown}
    return any(
        new != old and json.dumps(new) in texts for new, old in zip(edited, shown, strict=True)
    )


def edited_entry(stream: str, entry: Entry, text: str) -> Entry:
    """The entry with `content` replaced by the JSON that an operator typed."""
    original = content(stream, entry)
    try:
        typed = json.loads(text.lstrip("\ufeff"), object_pairs_hook=_refuse_repeats)
        encode_json(typed)
    except (ValueError, RecursionError) as error:
        raise Refused(_("This is not valid JSON: %(reason)s") % {"reason": error}) from error
    value = _unmask(typed, original, mask(original))
    message, options = read(stream, entry), registry.options_of(stream)
    if message and json.loads(message.data) != raw_fields(entry.fields):
        # Whatever format it came in, the edit is stored in ours.
        is_binary = message.is_binary and isinstance(value, str)
        named = raw_fields(
            message._replace(data=encode_json(value), is_binary=is_binary).to_fields()
        )
    elif isinstance(value, dict):
        named = {n: v if isinstance(v, str) else encode_json(v) for n, v in value.items()}
    else:
        raise Refused(_("Give the entry's fields as a JSON object."))
    try:
        fields = [part.encode(errors="surrogateescape") for pair in named.items() for part in pair]
        edited = entry._replace(fields=fields)
        codec.decode(options, edited).to_event(stream)
    except (InvalidEvent, UnicodeEncodeError) as error:
        raise Refused(str(error)) from error
    return edited
