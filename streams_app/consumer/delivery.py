"""One entry on its way through one group."""

from django.utils.functional import cached_property

from streams_app.core import codec
from streams_app.core.codec import Message
from streams_app.core.declarations import Group, Handler
from streams_app.core.entries import Entry, id_order, to_position
from streams_app.core.hashing import hash64, hash128
from streams_app.db.dialect import DedupRow
from streams_app.errors import InvalidEvent
from streams_app.event import Event
from streams_app.models import FailedEvent


class Delivery:
    message: Message | None = None
    handler: Handler | None = None
    error: InvalidEvent | None = None
    """Why the entry cannot be decoded."""
    row: FailedEvent | None = None
    """Set if it comes from the key queue."""
    dedup_row: DedupRow | None = None
    attempt = 1
    data_hash = 0
    redelivered = False
    """An earlier holder vanished, perhaps killed by this very event."""
    holder = ""
    """Set on a copy of an entry that this other consumer has in flight."""
    batch_limit = 0
    """Set once its batch has been split."""
    on_dead_crashed = False
    _unused_event: Event | None = None

    def __init__(self, group: Group, entry: Entry) -> None:
        self.group = group
        self.entry = entry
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
        delivery.row, delivery.attempt = row, row.attempts
        delivery.batch_limit = row.batch_limit or 0
        if row.edited_fields:
            # The producer repeating its original is a duplicate of the edit, not a conflict.
            original = cls(group, row.original_entry())
            delivery.data_hash = original.data_hash or delivery.data_hash
        return delivery

    def set_previous(self, previous: str) -> None:
        assert self.message is not None
        if previous != self.message.previous:
            named = dict(zip(self.entry.fields[::2], self.entry.fields[1::2], strict=True))
            named[b"previous"] = previous.encode()
            self.entry = self.entry._replace(fields=[p for pair in named.items() for p in pair])
            self.message, self._unused_event = self.message._replace(previous=previous), None

    def peek(self) -> Event:
        """The event, for code that will not change it."""
        event = self._unused_event = self.event()
        return event

    def event(self) -> Event:
        """A fresh event each time, since a handler may change its data."""
        assert self.message is not None
        event, self._unused_event = self._unused_event, None
        if event is None or self.attempt != 1:
            return self.message.to_event(self.group.stream.name, self.attempt)
        return event

    @property
    def place(self) -> tuple[int, int, int]:
        return (self.entry.partition, *id_order(self.entry.id))

    @property
    def position(self) -> int:
        return to_position(self.entry.id)

    @property
    def origin(self) -> tuple[str, int] | None:
        return codec.origin(self.entry.fields)

    @property
    def size(self) -> int:
        return sum(map(len, self.entry.fields))

    @property
    def key(self) -> bytes:
        if self.message:
            return self.message.key.encode()
        return codec.order_key(self.group.stream, self.entry.fields)

    @property
    def applies_anyway(self) -> bool:
        """An operator has asked for it to run although its business ID was applied."""
        return self.row is not None and self.row.apply_anyway

    @cached_property
    def identity(self) -> str:
        """The same for every copy of an event, whatever entry ID a resend gives it."""
        group, message = self.group, self.message
        if message is None:
            content = [str(self.place), hash128(b"\0".join(self.entry.fields))]
        else:
            content = [message.id, message.type, message.key, message.business_id, message.data]
        return hash128("\0".join([*group.stored_as, *content]).encode())

    @cached_property
    def queue(self) -> int:
        """Names its key queue. Without a key or without order, each event has one to itself."""
        key = self.key.hex() if self.group.options.ordered else ""
        return hash64(f"{self.group.stream.name}\0{self.group.stored_name}\0{key or self.identity}")


Run = list[Delivery]
"""What one call of a handler gets: a single event, or a batch."""
