"""One entry on its way through one group."""

from typing import Any, NamedTuple

from django.utils.functional import cached_property

from streams_app import codec
from streams_app.codec import Message
from streams_app.declarations import Group, Handler
from streams_app.entries import Entry, id_order
from streams_app.errors import InvalidEvent
from streams_app.event import Event
from streams_app.hashing import hash64, hash128
from streams_app.models import FailedEvent


class Receipt(NamedTuple):
    """The `ProcessedEvent` that applying a delivery writes."""

    business_hash: int
    scope_hash: int
    data_hash: int
    generated_id: bool
    type: str
    business_id: str
    event_id: str
    attempt: int
    key_hash: int


def scope_hash(group: Group, event_type: str, business_id: str) -> int:
    return hash64(f"{group.stream.name}\0{group.name}\0{event_type}\0{business_id}")


def once_per_scope_hash(group: Group, pattern: str, value: str) -> int:
    return scope_hash(group, f"\0{pattern}", value)


class Delivery:
    message: Message | None = None
    handler: Handler | None = None
    error: Exception | None = None
    row: FailedEvent | None = None
    # An earlier holder vanished, perhaps killed by this very event.
    redelivered = False
    attempt = 1
    data_hash = 0
    _unused_event: Event | None = None

    def __init__(self, group: Group, entry: Entry) -> None:
        self.group = group
        self.entry = entry
        self.place = (entry.partition, *id_order(entry.id))
        try:
            if not entry.fields:
                raise InvalidEvent(
                    "The entry was deleted from Redis while pending, and no outbox row here "
                    "has its ID. It came from another producer, or was a spare copy of an event "
                    "that was sent twice."
                )
            self.message = codec.decode(group.stream, entry)
            self._unused_event = event = self.message.to_event(group.stream.name)
            self.data_hash = hash64(codec.canonical_json(event.data))
        except InvalidEvent as error:
            self.error = error
        else:
            self.handler = group.handler_for(event.type)

    @classmethod
    def from_row(cls, group: Group, row: FailedEvent) -> "Delivery":
        delivery = cls(group, row.entry())
        delivery.row = row
        if row.edited_fields:
            # The producer repeating its original is a duplicate of the edit, not a conflict.
            original = cls(group, row.original_entry())
            delivery.data_hash = original.data_hash or delivery.data_hash
        return delivery

    def event(self) -> Event:
        """A fresh event each time, since a handler may change its data."""
        assert self.message is not None
        event, self._unused_event = self._unused_event, None
        if event is None or self.attempt != 1:
            return self.message.to_event(self.group.stream.name, self.attempt)
        return event

    @property
    def order_key(self) -> bytes:
        if self.message:
            return self.message.key.encode()
        return codec.order_key(self.group.stream, self.entry.fields)

    @cached_property
    def identity(self) -> str:
        """The same for every copy of an event, whatever entry ID a resend gives it."""
        group, message = self.group, self.message
        if message is None:
            content = [str(self.place), hash128(b"\0".join(self.entry.fields))]
        else:
            content = [message.id, message.type, message.key, message.business_id, message.data]
        return hash128("\0".join([group.stream.name, group.name, *content]).encode())

    @cached_property
    def line(self) -> int:
        key = self.order_key.hex() if self.group.options.ordered else ""
        return hash64(f"{self.group.stream.name}\0{self.group.name}\0{key or self.identity}")

    @cached_property
    def receipt(self) -> Receipt:
        """Raises if the handler's `once_per` has no value for this event."""
        message, handler = self.message, self.handler
        assert message is not None and handler is not None
        if handler.once_per is None:
            value, generated = message.business_id, message.business_id_is_generated
            scope = scope_hash(self.group, message.type, value)
        else:
            # The first type names the handler, so that renaming the function repeats nothing.
            value, generated = self._once_per(handler), False
            scope = once_per_scope_hash(self.group, handler.types[0], value)
        business_hash = hash64(value)
        return Receipt(
            business_hash,
            scope,
            self.data_hash,
            generated,
            message.type,
            value,
            message.id,
            self.attempt,
            business_hash if value == message.key else hash64(message.key),
        )

    def _once_per(self, handler: Handler) -> str:
        value: Any
        if callable(handler.once_per):
            name, value = "The result of once_per", handler.once_per(self.event())
        else:
            event = self._unused_event = self.event()
            name = f"The once_per field {handler.once_per!r}"
            value = event.data.get(handler.once_per) if isinstance(event.data, dict) else None
        if value is None:
            raise InvalidEvent(f"{name} is missing.")
        if isinstance(value, tuple | list):
            value = codec.encode_json([codec.clean_id(part, name) for part in value])
        return codec.clean_id(value, name)
