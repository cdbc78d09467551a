"""The wire format: flat CloudEvents entries, and the flat entries of other producers."""

import base64
import json
import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from django.utils.duration import duration_iso_string
from django.utils.functional import Promise

from streams_app.core import clock
from streams_app.core.declarations import StreamOptions
from streams_app.core.entries import Entry, Fields, id_instant
from streams_app.errors import InvalidEvent
from streams_app.event import Event

MAX_DATA = 1024 * 1024
MAX_ENTRY = MAX_DATA + 8 * 1024  # Room for the attributes around the largest data.
MAX_ID = 255
MAX_DEPTH = 100
FIELDS = (
    *("specversion", "id", "source", "type", "subject", "time", "businessid", "data"),
    *("outbox", "previous", "traceparent", "forgroup"),
)
"""Of our own entries, in order. The last few are left out when they are empty."""
OPTIONAL_FIELDS = 3
_USUAL_NAMES = list(FIELDS[:-OPTIONAL_FIELDS])
_ORIGIN_AT = FIELDS.index("outbox") * 2
_PLAIN_IDS = re.compile("\0".join([f"[!-~]{{1,{MAX_ID}}}"] * 4))
LONGEST_ORDER_KEY = MAX_ID * 4  # In bytes. Only an undecodable entry has a longer one.
NATIVE_KEY_FIELDS = ("subject", "businessid", "id")


class Message(NamedTuple):
    """An event as it is stored and sent, with `data` and `previous` still JSON text."""

    id: str
    type: str
    key: str
    business_id: str
    time: int
    data: str
    previous: str = ""
    traceparent: str = ""
    for_group: str = ""

    @property
    def business_id_is_generated(self) -> bool:
        return self.business_id in (self.id, f"{self.key}:{self.id}")

    def to_event(self, stream: str, attempt: int = 1) -> Event:
        event = object.__new__(Event)
        # A frozen dataclass's own `__init__` takes three times as long.
        vars(event).update(
            id=self.id,
            stream=stream,
            type=self.type,
            key=self.key,
            business_id=self.business_id,
            time=clock.to_datetime(self.time),
            data=_parse(self.data, "data"),
            previous=_parse(self.previous, "previous") if self.previous else None,
            attempt=attempt,
        )
        return event

    def own_values(self, origin: str) -> tuple[str, ...]:
        """One for each of the `FIELDS` that `shared_values` does not have."""
        id_, type_, key, business_id, time, data = self[:6]
        return (id_, type_, key, wire_time(time), business_id, data, origin, *self[6:])

    def to_fields(self, source: str, origin: str = "") -> Fields:
        shared, own = shared_values(source), iter(self.own_values(origin))
        pairs = [(name, shared.get(name) or next(own)) for name in FIELDS]
        return [part.encode() for pair in pairs if pair[1] for part in pair]


def origin_text(token: str, row_id: int) -> str:
    return f"{token}:{row_id}"


def origin(fields: Fields) -> tuple[str, int] | None:
    """The database token and the outbox row that a relay has written on an entry."""
    if len(fields) > _ORIGIN_AT and fields[_ORIGIN_AT] == b"outbox":
        token, _, row_id = fields[_ORIGIN_AT + 1].partition(b":")
        if row_id.isdigit() and len(row_id) < 19:
            return token.decode("latin-1"), int(row_id)
    return None


def shared_values(source: str) -> dict[str, str]:
    return {"specversion": "1.0", "source": source}


@lru_cache(maxsize=64)
def _wire_second(second: int) -> str:
    return clock.to_datetime(second * clock.SECOND).isoformat().removesuffix("+00:00")


def wire_time(instant: int) -> str:
    return f"{_wire_second(instant // clock.SECOND)}.{instant % clock.SECOND:06}+00:00"


def plain_value(value: object) -> Any:
    """The JSON form of a value that JSON has no type for."""
    if isinstance(value, datetime | date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        if not value.is_finite():
            raise ValueError(f"Decimal {value} is not a finite number")
        return str(value)
    if isinstance(value, UUID | Promise):
        return str(value)
    if isinstance(value, timedelta):
        return duration_iso_string(value)
    if isinstance(value, Enum):
        return value.value
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")


def plain_binary(value: bytes | memoryview) -> str:
    return base64.b64encode(value).decode()


_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=plain_value).encode
_encode_sorted = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, sort_keys=True, check_circular=False
).encode


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


_decoder = json.JSONDecoder(parse_constant=_refuse_constant)


def encode_json(data: Any) -> str:
    try:
        text = _encode(data)
    except (TypeError, ValueError, RecursionError) as error:
        reason = "NaN and infinity are not JSON" if "Out of range" in str(error) else error
        raise InvalidEvent(f"The event's data cannot be encoded: {reason}.") from error
    _check_depth(text, data, "The event's data")
    return text


def canonical_json(data: Any) -> str:
    """The same text for the same data, however its producer ordered or spaced it."""
    try:
        return _encode_sorted(data)
    except ValueError as error:
        raise InvalidEvent("The entry's data holds a number too large for a float.") from error


def _parse(text: str, name: str) -> Any:
    try:
        # `decode` spends a third of its time on white space, which our own entries never have.
        data, end = _decoder.raw_decode(text) if text[:1] == "{" else (None, -1)
        if end != len(text):
            data = _decoder.decode(text)
    except (ValueError, RecursionError) as error:
        raise InvalidEvent(f"The entry's {name!r} field is not valid JSON: {error}.") from error
    _check_depth(text, data, f"The entry's {name!r} field")
    return data


def _check_depth(text: str, data: Any, what: str) -> None:
    """Everything that walks data by recursion, here and in handlers, relies on this limit."""
    if text.count("{") + text.count("[") <= MAX_DEPTH:
        return
    level = [data]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list | tuple)]
        if not nested:
            return
        level = [i for item in nested for i in (item.values() if isinstance(item, dict) else item)]
    raise InvalidEvent(f"{what} is nested more than {MAX_DEPTH} levels deep.")


def clean_id(value: object, name: str) -> str:
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise InvalidEvent(
            f"{name} must be a string, an int or a UUID, not {type(value).__name__}."
        )
    if isinstance(value, int) and abs(value) >= 10**MAX_ID:  # Python may refuse to print it.
        raise InvalidEvent(f"{name} has more than {MAX_ID} digits, which is the limit.")
    text = str(value)
    if not text or text.isspace():
        raise InvalidEvent(f"{name} is empty.")
    if len(text) > MAX_ID:
        raise InvalidEvent(f"{name} has {len(text):,} characters; the limit is {MAX_ID}.")
    if not text.isprintable() and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in text):
        raise InvalidEvent(f"{name} holds a NUL or a lone surrogate, which cannot be stored.")
    return text


def flat_key_fields(stream: StreamOptions) -> list[str]:
    return [name for name in (stream.key_field, stream.business_id_field) if name]


def order_key(stream: StreamOptions, fields: Fields) -> bytes:
    """The key of any entry, even an undecodable one. `order_keys.lua` does the same."""
    named = dict(zip(fields[::2], fields[1::2], strict=True))
    names = NATIVE_KEY_FIELDS if b"specversion" in named else flat_key_fields(stream)
    values = (named.get(name.encode()) for name in names)
    return next(filter(None, values), b"")[:LONGEST_ORDER_KEY]


def decode(stream: StreamOptions, entry: Entry) -> Message:
    """Read an entry's attributes. Its JSON is parsed, and so checked, by `Message.to_event`."""
    size = sum(map(len, entry.fields))
    if size > MAX_ENTRY:
        raise InvalidEvent(f"The entry has {size:,} bytes; the limit is 1 MiB of data.")
    try:
        parts = list(map(bytes.decode, entry.fields))
    except UnicodeDecodeError as error:
        raise InvalidEvent("The entry is not UTF-8 text.") from error
    names = parts[::2]
    if names == _USUAL_NAMES and (message := _from_usual(parts)):
        return message
    named = dict(zip(names, parts[1::2], strict=True))
    if len(named) < len(names):
        repeated = next(name for name, first in zip(names, [*named, None]) if name != first)  # noqa: B905
        raise InvalidEvent(f"The entry has the field {repeated[:MAX_ID]!r} more than once.")
    if "specversion" in named:
        return _from_cloudevent(named, entry)
    if stream.reads_flat_entries:
        return _from_flat(stream, named, entry)
    raise InvalidEvent(
        "The entry has no 'specversion' field. To read flat entries from another producer, "
        "give the Stream a type_field, business_id_field or key_field."
    )


def _from_usual(parts: list[str]) -> Message | None:
    """A shortcut for the entries that the relay writes. None leaves any doubt to the full check."""
    version, event_id, _, event_type, key, time, business_id, data, _ = parts[1::2]
    ids = (event_id, event_type, key, business_id)
    if version != "1.0" or not _PLAIN_IDS.fullmatch("\0".join(ids)):
        return None
    return Message(*ids, _read_time(time), data)


def _required(named: dict[str, str], name: str) -> str:
    value = named.get(name)
    if value is None:
        raise InvalidEvent(f"The entry has no {name!r} field.")
    if value and len(value) <= MAX_ID and "\0" not in value and not value.isspace():
        return value
    return clean_id(value, f"The entry's {name!r} field")


def _from_cloudevent(named: dict[str, str], entry: Entry) -> Message:
    if named["specversion"] != "1.0":
        raise InvalidEvent("The entry's 'specversion' is not 1.0.")
    event_id = _required(named, "id")
    key = _required(named, "subject") if named.get("subject") else None
    business_id = named.get("businessid", event_id)
    if business_id != event_id and (key is None or business_id != f"{key}:{event_id}"):
        business_id = _required(named, "businessid")
    return Message(
        event_id,
        _required(named, "type"),
        key or business_id,
        business_id,
        _read_time(named["time"]) if "time" in named else id_instant(entry.id),
        named.get("data", "{}"),
        named.get("previous", ""),
        named.get("traceparent", ""),
        named.get("forgroup", ""),
    )


def _read_time(text: str) -> int:
    try:
        moment = datetime.fromisoformat(text.upper())
        if moment.tzinfo is not None:
            return clock.to_instant(moment if moment.tzinfo is UTC else moment.astimezone(UTC))
    except (ValueError, OverflowError):
        pass
    raise InvalidEvent(
        "The entry's 'time' field must be an RFC 3339 time with its offset, "
        "such as 2027-01-31T09:30:00Z."
    )


def _from_flat(stream: StreamOptions, named: dict[str, str], entry: Entry) -> Message:
    event_id = entry.id if entry.partition < 0 else f"{entry.id}@{entry.partition}"
    id_field = stream.business_id_field
    business_id = _required(named, id_field) if id_field else event_id
    return Message(
        event_id,
        _required(named, stream.type_field) if stream.type_field else "",
        _required(named, stream.key_field) if stream.key_field else business_id,
        business_id,
        id_instant(entry.id),
        _encode(named),
    )


def dump_fields(fields: Fields) -> str:
    """Any entry as ASCII JSON, byte for byte."""
    return _encode([part.decode(errors="surrogateescape") for part in fields])


def load_fields(text: str) -> Fields:
    return [part.encode(errors="surrogateescape") for part in json.loads(text)]
