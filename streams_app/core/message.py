"""An event inside the app, and as the outbox and the wire hold it."""

import base64
import json
from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from streams_app.core import clock, headers
from streams_app.core.entries import Fields, to_entry_id
from streams_app.core.jsontext import encode_json, parse_json
from streams_app.core.masking import Secrets, secrets_in
from streams_app.event import Event

MAX_DATA = 1024 * 1024
FIELDS = (
    *("specversion", "id", "source", "type", "subject", "time", "businessid"),
    *("datacontenttype", "data", "outbox", "previous", "traceparent"),
)
"""Of our own entries, in order. The context's attributes follow."""
OPTIONAL_FIELDS = 2
"""The last are left out when they are empty."""
_TEXT_ATTRIBUTES = {
    "correlation_id": "correlationid",
    "causation_id": "causationid",
    "causation_hash": "causationhash",
    "tracestate": "tracestate",
    "for_group": "forgroup",
    "first_entry": "firstentry",
}
CONTEXT_ATTRIBUTES = {*_TEXT_ATTRIBUTES.values(), "typeversion", "headers", headers.TENANT}


class Context(NamedTuple):
    """What only some events have."""

    version: int = 1
    headers: Mapping[str, Any] = MappingProxyType({})
    correlation_id: str = ""
    causation_id: str = ""
    causation_hash: str = ""
    """Of the cause's business ID. Event IDs have no index, so the timeline looks for this."""
    traceparent: str = ""
    tracestate: str = ""
    for_group: str = ""
    first_entry: str = ""
    """On a resent entry, the ID that the event had when it was first sent."""

    def attributes(self) -> dict[str, str]:
        """As CloudEvents extensions, whose names are too restricted to be those of headers."""
        named = {wire: getattr(self, name) for name, wire in _TEXT_ATTRIBUTES.items()}
        others = dict(self.headers)
        named[headers.TENANT] = others.pop(headers.TENANT, "")
        named["headers"] = others and encode_json(others)
        named["typeversion"] = self.version != 1 and str(self.version)
        return {name: value for name, value in named.items() if value}

    @classmethod
    def of(cls, attributes: Mapping[str, str], traceparent: str = "") -> "Context":
        """The reverse of `attributes`."""
        own = json.loads(attributes["headers"]) if "headers" in attributes else {}
        if headers.TENANT in attributes:
            own[headers.TENANT] = attributes[headers.TENANT]
        texts = {name: attributes.get(wire, "") for name, wire in _TEXT_ATTRIBUTES.items()}
        return cls(int(attributes.get("typeversion", 1)), own, traceparent=traceparent, **texts)


NO_CONTEXT = Context()


class Message(NamedTuple):
    """An event with its `data` and `previous` still JSON text."""

    id: str
    type: str
    key: str
    business_id: str
    time: int
    data: str
    previous: str = ""
    source: str = ""
    context: Context = NO_CONTEXT
    id_is_per_source: bool = False
    """It has no business ID of its own, so another source may use the same."""
    is_binary: bool = False
    """Its `data` is a string of base64."""

    @property
    def business_id_is_generated(self) -> bool:
        return self.business_id in (self.id, f"{self.key}:{self.id}")

    @property
    def tenant(self) -> str:
        return self.context.headers.get(headers.TENANT, "")

    def to_event(self, stream: str, attempt: int = 1, **replaced: Any) -> Event:
        event, context = object.__new__(Event), self.context
        if "data" not in replaced:
            data = parse_json(self.data, "data")
            replaced["data"] = base64.b64decode(data) if self.is_binary else data
        # A frozen dataclass's own `__init__` takes three times as long.
        vars(event).update(
            id=self.id,
            stream=stream,
            type=self.type,
            key=self.key,
            business_id=self.business_id,
            time=clock.to_datetime(self.time),
            previous=parse_json(self.previous, "previous") if self.previous else None,
            attempt=attempt,
            source=self.source,
            version=context.version,
            headers={} if context is NO_CONTEXT else dict(context.headers),
            correlation_id=context.correlation_id or self.id,
            causation_id=context.causation_id or None,
        )
        vars(event).update(replaced)
        return event

    def secrets(self) -> Secrets:
        event = self.to_event("")
        return secrets_in(event.data, event.previous, dict(event.headers))

    def stored(self) -> "Stored":
        attributes = self.context is not NO_CONTEXT and self.context.attributes()
        text = encode_json(attributes) if attributes else ""
        return Stored(*self[:7], self.context.traceparent, text)

    def to_fields(self, origin: str = "") -> Fields:
        """An entry that reads as this message."""
        named = self.stored().to_named(self.source, origin)
        if self.id_is_per_source:
            del named["businessid"]
        if self.is_binary:
            del named["datacontenttype"]
            named["data_base64"] = json.loads(named.pop("data"))
        return [part.encode() for pair in named.items() for part in pair]


class Stored(NamedTuple):
    """A message in the outbox's columns. The relay sends it without parsing any."""

    event_id: str
    type: str
    key: str
    business_id: str
    time: int
    data: str
    previous: str
    traceparent: str
    attributes: str
    """The context's, as a JSON object, or empty."""

    def to_message(self, source: str) -> Message:
        context = NO_CONTEXT
        if self.attributes or self.traceparent:
            context = Context.of(json.loads(self.attributes or "{}"), self.traceparent)
        return Message(*self[:7], source, context)

    def resent(self, first_position: int) -> "Stored":
        attributes = json.loads(self.attributes or "{}")
        attributes[_TEXT_ATTRIBUTES["first_entry"]] = to_entry_id(first_position)
        return self._replace(attributes=encode_json(attributes))

    def own_values(self, origin: str) -> tuple[str, ...]:
        """One for each of the `FIELDS` that `shared_values` lacks, and then the attributes."""
        id_, type_, key, business_id, time, data, previous, traceparent, attributes = self
        named = (id_, type_, key, wire_time(time), business_id, data)
        return (*named, origin, previous, traceparent, attributes)

    def to_named(self, source: str, origin: str) -> dict[str, str]:
        """What `append.lua` makes of it."""
        shared, own = shared_values(source), iter(self.own_values(origin))
        named = {name: shared[name] if name in shared else next(own) for name in FIELDS}
        return {n: value for n, value in named.items() if value} | json.loads(next(own) or "{}")


def shared_values(source: str) -> dict[str, str]:
    return {"specversion": "1.0", "source": source, "datacontenttype": "application/json"}


@lru_cache(maxsize=64)
def _wire_second(second: int) -> str:
    return clock.to_datetime(second * clock.SECOND).isoformat().removesuffix("+00:00")


def wire_time(instant: int) -> str:
    return f"{_wire_second(instant // clock.SECOND)}.{instant % clock.SECOND:06}+00:00"
