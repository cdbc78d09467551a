"""Event IDs, business IDs, keys and types: short text that every database can hold."""

import os
from enum import Enum
from uuid import UUID

from streams_app.core import clock
from streams_app.core.hashing import hash128
from streams_app.errors import InvalidEvent

MAX_ID = 255


def new_event_id() -> str:
    """A version 7 UUID. These sort by time, and cost a fraction of `uuid4()` to format."""
    stamp, noise = f"{clock.now() // 1000:012x}", os.urandom(10).hex()
    variant = "89ab"[int(noise[3], 16) % 4]
    return f"{stamp[:8]}-{stamp[8:]}-7{noise[:3]}-{variant}{noise[4:7]}-{noise[7:19]}"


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


def fitted_id(text: str, name: str) -> str:
    """For another system's value, which may be of any length. A hash stands in for its end."""
    if len(text) > MAX_ID:
        text = f"{text[: MAX_ID - 33]}~{hash128(text.encode(errors='surrogatepass'))}"
    return clean_id(text, name)
