import json
from typing import Any

from streams_app.core import codec
from streams_app.core.declarations import matches, registry
from streams_app.core.text import suggest
from streams_app.db.aliases import outbox_aliases
from streams_app.event import Event
from streams_app.models import OutboxEvent
from streams_app.stream import Id, Stream

_ANY: Any = object()


def usable_aliases() -> list[str]:
    """The outbox aliases that the running test is allowed to use."""
    return outbox_aliases(skip_on=(AssertionError,))


def published(type: str = "*", *, stream: Stream | str | None = None) -> list[Event]:
    """The events published so far, in order, whether sent, unsent or delayed, but not cancelled."""
    name = stream.name if isinstance(stream, Stream) else stream
    if name is not None and name.removesuffix(":dlq") not in registry.streams:
        raise ValueError(f"Unknown stream {name!r}.{suggest(name, registry.streams)}")
    rows = [
        row
        for alias in usable_aliases()
        for row in OutboxEvent.objects.using(alias)
        .filter(state__lte=OutboxEvent.State.SENT)
        .order_by("id")
        if name in (None, row.stream) and matches(row.type, [type])
    ]
    return [row.to_message().to_event(row.stream) for row in rows]


def _contains(actual: Any, expected: Any) -> bool:
    if isinstance(actual, dict) and isinstance(expected, dict):
        return all(name in actual and actual[name] == value for name, value in expected.items())
    return bool(actual == expected)


def assert_published(
    type: str,
    data: Any = _ANY,
    *,
    stream: Stream | str | None = None,
    business_id: Id | None = None,
    key: Id | None = None,
    count: int = 1,
) -> list[Event]:
    """Assert that exactly `count` events match, and return them. A dict matches as a subset."""
    __tracebackhide__ = True
    expected = data if data is _ANY else json.loads(codec.encode_json(data))
    found = [
        event
        for event in published(type, stream=stream)
        if (expected is _ANY or _contains(event.data, expected))
        and (business_id is None or event.business_id == str(business_id))
        and (key is None or event.key == str(key))
    ]
    if len(found) != count:
        wanted = type + ("" if expected is _ANY else f" with {expected!r}")
        wanted += "".join(
            f", {n}={v!r}" for n, v in (("business_id", business_id), ("key", key)) if v is not None
        )
        lines = [
            f"  {e.stream} {e.type} key={e.key} business_id={e.business_id} {e.data!r}"
            for e in published()
        ]
        raise AssertionError(
            f"Expected {count} of {wanted}, found {len(found)}. Published:\n"
            + ("\n".join(lines) or "  nothing")
        )
    return found


def assert_not_published(type: str = "*", data: Any = _ANY, **filters: Any) -> None:
    __tracebackhide__ = True
    assert_published(type, data, count=0, **filters)
