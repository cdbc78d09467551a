"""What a header may be."""

import json
import re
from collections.abc import Mapping
from enum import Enum
from uuid import UUID

from streams_app.core.ids import clean_id
from streams_app.errors import InvalidEvent

MAX_BYTES = 8 * 1024
"""Of all an event's headers, as JSON."""
TENANT, CORRELATION_ID, REQUEST_ID = "tenant", "correlation_id", "request_id"
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")

Changes = Mapping[str, str | None]
"""Headers to set. None removes one that the event would otherwise get."""


def _clean_value(name: str, value: object) -> str | None:
    value = value.value if isinstance(value, Enum) else value
    if value is None or (value == "" and name in (TENANT, CORRELATION_ID, REQUEST_ID)):
        return None
    if name in (TENANT, CORRELATION_ID, REQUEST_ID):
        return clean_id(value, f"The header {name!r}")
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise InvalidEvent(
            f"The header {name!r} must be a string, an int or a UUID, not {type(value).__name__}."
        )
    return str(value)


def clean(headers: object) -> dict[str, str | None]:
    if not isinstance(headers, Mapping):
        raise InvalidEvent(f"headers must be a dict, not {type(headers).__name__}.")
    for name in headers:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InvalidEvent(
                f"A header's name must be 1 to 64 letters, digits or _ . -, not {name!r:.80}."
            )
    cleaned = {name: _clean_value(name, value) for name, value in headers.items()}
    merged(cleaned)
    return cleaned


def merged(*layers: Changes) -> dict[str, str]:
    """Later ones win."""
    changes = {name: value for layer in layers for name, value in layer.items()}
    headers = {name: value for name, value in changes.items() if value is not None}
    if headers and (size := len(json.dumps(headers))) > MAX_BYTES:
        largest = max(headers, key=lambda name: len(headers[name]))
        raise InvalidEvent(
            f"The headers are {size:,} bytes as JSON; the limit is 8 KiB. "
            f"The largest is {largest!r}."
        )
    return headers


def usable(headers: Mapping[str, object]) -> dict[str, str]:
    """Those of another system's that we can hold, leaving half the room for what handlers add."""
    kept, room = dict[str, str](), MAX_BYTES // 2
    for name, value in headers.items():
        try:
            one = merged(clean({name: value}))
        except InvalidEvent:
            continue
        if (size := len(json.dumps(one))) <= room:
            kept, room = kept | one, room - size
    return kept


def correlation_id(headers: Mapping[str, str], inherited: str = "") -> str:
    """Empty if the event starts a chain under its own ID."""
    return headers.get(CORRELATION_ID) or inherited or headers.get(REQUEST_ID, "")
