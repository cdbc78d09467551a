"""Check what `publish` was given, and make it a message."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from django.utils import timezone

from streams_app.core import clock, headers
from streams_app.core.declarations import StreamOptions
from streams_app.core.event_types import EventType
from streams_app.core.message import Context, Message
from streams_app.errors import InvalidEvent
from streams_app.outbox.write import new_message

NO_DATA: Any = object()


class Draft(NamedTuple):
    """The arguments of `publish`."""

    type: Any
    data: Any = NO_DATA
    business_id: Any = None
    key: Any = None
    delay: Any = None
    at: Any = None
    headers: Any = None

    @classmethod
    def of(cls, item: object) -> "Draft":
        """From an item of `publish_many`."""
        if is_model(item):
            return cls(item)
        if isinstance(item, Mapping) and item.keys() <= {*cls._fields}:
            if "type" in item and ("data" in item or is_model(item["type"])):
                return cls(**item)
            if is_model(item.get("data")):
                return cls(type(item["data"]), **item)
        raise InvalidEvent(
            "Each event must be an instance of an event class, or a dict with 'type' and 'data', "
            "and optionally 'business_id', 'key', 'delay', 'at' or 'headers'."
        )


def is_model(thing: object) -> bool:
    """Whether it is a dataclass or a Pydantic model, or an instance of one."""
    return is_dataclass(thing) or hasattr(thing, "__pydantic_validator__")


def declared_type(stream: StreamOptions, thing: object) -> EventType:
    """Of a class or its instance."""
    cls = thing if isinstance(thing, type) else type(thing)
    if declared := stream.event_type_of(cls):
        return declared
    if not is_model(cls):
        raise InvalidEvent(f"type must be a string or a typed event, not {cls.__name__}.")
    raise InvalidEvent(
        f"{cls.__qualname__} is no event of stream {stream.name!r}. "
        'Declare it with the stream\'s decorator, as in @stream.event("its.type").'
    )


def to_message(stream: StreamOptions, draft: Draft) -> tuple[Message, Any]:
    """Also return the checked instance, if the event was given as one."""
    name, data, business_id, key = draft[:4]
    instance, declared = None, stream.event_types.get(name) if isinstance(name, str) else None
    if not isinstance(name, str):
        declared = declared_type(stream, name)
        if not isinstance(name, type):
            if data is not NO_DATA:
                raise InvalidEvent("A typed event holds its own data, so pass no more.")
            data = name
    if data is NO_DATA:
        raise InvalidEvent("The event has no data. For an empty one, pass {}.")
    if declared is not None:
        is_typed = is_model(data) or name is declared.cls
        checked, data = declared.checked(data) if is_typed else (declared.load(data), data)
        if business_id is None:
            business_id = declared.select(declared.business_id, checked, "business ID")
        key = declared.select(declared.key, checked, "key") if key is None else key
        name, instance = declared.name, checked if is_typed else None
    message = new_message(name, data, business_id, key)
    if draft.headers is not None:
        message = message._replace(context=Context(headers=headers.clean(draft.headers)))
    return message, instance


def due_time(now: int, delay: timedelta | float | None, at: datetime | None) -> int | None:
    """When an event is due, given the database's `now`. None means at once."""
    if delay is not None and at is not None:
        raise InvalidEvent("Give delay= or at=, not both.")
    if at is None:
        try:
            due = now + round(clock.to_seconds(delay or 0, "delay") * clock.SECOND)
        except (TypeError, ValueError) as error:
            raise InvalidEvent(str(error)) from None
    elif not isinstance(at, datetime):
        raise InvalidEvent(f"at must be a datetime, not {type(at).__name__}.")
    elif timezone.is_naive(at):
        raise InvalidEvent("at has no time zone. Use django.utils.timezone.make_aware().")
    else:
        due = clock.to_instant(at)
        if due > clock.to_instant(datetime.max.replace(tzinfo=UTC)):
            raise InvalidEvent("at is after the year 9999 in UTC.")
    return due if due > now else None
