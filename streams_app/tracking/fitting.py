"""Make a row's event, within the limits of any event."""

from collections.abc import Collection
from typing import Any

from streams_app.core.jsontext import encode_json
from streams_app.core.message import MAX_DATA, Message
from streams_app.errors import InvalidEvent
from streams_app.outbox.write import new_message

OMITTED = "_omitted"
"""In an event's data, this names the values that were left out to make it fit."""


def row_message(
    event_type: str,
    key: str,
    data: dict[str, Any],
    previous: dict[str, Any] | None = None,
    written: Collection[str] = (),
) -> Message:
    """A row that is already too large for an event can still be changed, mended and deleted.

    So any value may be left out but those being `written`.
    """
    shown, old = data, previous
    omitted: list[str] = []
    while True:
        try:
            return new_message(event_type, shown, key=key, previous=old, generate_from_key=True)
        except InvalidEvent:
            if not omitted:
                parts = {"data": dict(data), "previous": dict(previous or {})}
            spare = [("data", name) for name in parts["data"] if name not in written]
            if not (spare := [*spare, *(("previous", name) for name in parts["previous"])]):
                raise
        part, name = max(spare, key=lambda place: _bulk(parts[place[0]][place[1]]))
        del parts[part][name]
        omitted.append(f"{part}.{name}")
        shown = {**parts["data"], OMITTED: omitted}
        old = None if previous is None else parts["previous"]


def _bulk(value: Any) -> int:
    try:
        return len(encode_json(value))
    except InvalidEvent:
        return MAX_DATA * 1000
