"""Transactional events for Django on Redis Streams."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streams_app.errors import InvalidEvent, Reject, Retry, Snooze
from streams_app.event import Event

if TYPE_CHECKING:
    from streams_app.consumer.call import arelease_connection, release_connection
    from streams_app.core.context import context
    from streams_app.stream import Stream
    from streams_app.tracking.capture import muted
    from streams_app.tracking.queryset import TrackedQuerySet

__all__ = [
    "Event",
    "InvalidEvent",
    "Reject",
    "Retry",
    "Snooze",
    "Stream",
    "TrackedQuerySet",
    "arelease_connection",
    "context",
    "muted",
    "release_connection",
]

# Django imports this package before models may be defined, and these names need models.
_LAZY = {
    "Stream": "streams_app.stream",
    "TrackedQuerySet": "streams_app.tracking.queryset",
    "arelease_connection": "streams_app.consumer.call",
    "context": "streams_app.core.context",
    "muted": "streams_app.tracking.capture",
    "release_connection": "streams_app.consumer.call",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
