"""The outboxes of this project, as a consumer finds the rows behind its entries."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import TypeVar

from django.db import connections
from django.db.models.functions import Length

from streams_app.consumer.delivery import Delivery
from streams_app.core import chunks, codec
from streams_app.core.declarations import Group
from streams_app.core.entries import Entry, to_entry_id
from streams_app.core.hashing import partition_of
from streams_app.core.schedules import tick_id
from streams_app.db import identity
from streams_app.db.aliases import outbox_aliases
from streams_app.db.errors import DATABASE_ERRORS
from streams_app.db.outbox import select_layout, select_states
from streams_app.models import OutboxEvent, PartitionCursor

T = TypeVar("T")
_ERASED = OutboxEvent.State.ERASED.value
_LOOK_AGAIN_AFTER = 60.0
CHUNK = {"most_items": 500, "most_bytes": 8 * chunks.MIB}


def delivery_of(
    group: Group, row: OutboxEvent, partition: int, position: int, token: str = ""
) -> Delivery:
    """As if the row had come from Redis at that place."""
    origin, message = token and codec.origin_text(token, row.id), row.to_message()
    if row.first_position not in (None, position):
        first = to_entry_id(row.first_position or 0)
        message = message._replace(context=message.context._replace(first_entry=first))
    return Delivery(group, Entry(partition, to_entry_id(position), message.to_fields(origin)))


def load_rows(alias: str, ids: Sequence[int]) -> Iterator[list[OutboxEvent]]:
    """In the order of `ids`, in chunks that are bounded in bytes."""
    rows = OutboxEvent.objects.using(alias)
    for some in chunks.in_chunks(ids):
        sizes = dict(
            rows.filter(id__in=some).values_list("id", Length("data") + Length("previous"))
        )
        for chunk in chunks.bounded(filter(sizes.__contains__, some), sizes.__getitem__, **CHUNK):
            found = rows.in_bulk(chunk)
            yield [found[row_id] for row_id in chunk if row_id in found]


class Outboxes:
    """An outbox that is down is an outage only if it is known to write the group's stream."""

    def __init__(self, group: Group, partitions: Sized = ()) -> None:
        """`partitions` are those that the group reads."""
        self.group = group
        self.partitions = partitions
        self._writers = {group.options.using}
        self._tokens: dict[str, str] = {}
        self._foreign: set[str] = set()
        self._expire_at = 0.0

    def _ask(self, alias: str, question: Callable[[str], T]) -> T | None:
        try:
            return question(alias)
        except DATABASE_ERRORS:
            if alias in self._writers:
                raise
            connections[alias].close()
            self.forget()
            return None

    def forget(self) -> None:
        self._expire_at = 0.0

    def tokens(self) -> dict[str, str]:
        """By alias."""
        if time.monotonic() > self._expire_at:
            aliases = dict.fromkeys([*outbox_aliases(), *self._writers])
            found = {alias: self._ask(alias, identity.token_of) for alias in aliases}
            self._tokens = {alias: token for alias, token in found.items() if token}
            self._foreign, self._expire_at = set(), time.monotonic() + _LOOK_AGAIN_AFTER
        return self._tokens

    def aliases_of(self, token: str) -> list[str]:
        """There are several if one alias began as a copy of another."""
        if token not in self._tokens.values() and token not in self._foreign:
            self.forget()
        found = [alias for alias, own in self.tokens().items() if own == token]
        self._writers.update(found)
        if not found:
            self._foreign.add(token)
        return found

    def cursor(self, alias: str, partition: int) -> PartitionCursor | None:
        rows = PartitionCursor.objects.using(alias).filter(
            stream=self.group.stream.name, partition=partition
        )
        return rows.first()

    def cursors(self, partition: int) -> Iterator[tuple[str, PartitionCursor]]:
        for alias in list(self.tokens()):
            if cursor := self._ask(alias, lambda alias: self.cursor(alias, partition)):
                self._writers.add(alias)
                yield alias, cursor

    def look_up(self, deliveries: Sequence[Delivery]) -> tuple[set[Delivery], set[Delivery]]:
        """Of those that these outboxes sent: which have lost their rows, and which are void."""
        by_token: dict[str, dict[Delivery, int]] = defaultdict(dict)
        for delivery in deliveries:
            if origin := delivery.origin:
                by_token[origin[0]][delivery] = origin[1]
        gone, void = set[Delivery](), set[Delivery]()
        for token, rows in by_token.items():
            missing = {delivery: delivery.message.id for delivery in rows if delivery.message}
            for alias in (aliases := self.aliases_of(token)):
                # A database that has gone back gives the same row IDs to other events.
                known = select_states(alias, rows.values())
                found = {d: known[event_id] for d, event_id in missing.items() if event_id in known}
                missing = {d: event_id for d, event_id in missing.items() if d not in found}
                void.update(d for d, (state, _) in found.items() if state == _ERASED)
                if len(self.partitions) > 1:
                    unrecorded = [d for d, (_, at) in found.items() if not at or at > d.position]
                    void.update(self._outside_layout(alias, unrecorded))
            for partition in {delivery.entry.partition for delivery in missing if aliases}:
                cursors = [self.cursor(alias, partition) for alias in aliases]
                pruned = max((cursor and cursor.pruned_through) or 0 for cursor in cursors)
                here = [delivery for delivery in missing if delivery.entry.partition == partition]
                gone.update(d for d in here if d.position > pruned and not _is_tick(d))
        return gone, void

    def _outside_layout(self, alias: str, unrecorded: Sequence[Delivery]) -> Iterator[Delivery]:
        """The database has gone back to before the change of partitions that these were sent under.

        Earlier events of their keys may still wait on other partitions. The relay will send these
        again once those are done.
        """
        if not unrecorded:
            return
        layout = select_layout(alias, self.group.stream.name)
        for delivery in unrecorded:
            assert delivery.message is not None
            if (
                layout is None
                or partition_of(delivery.message.key, layout[0]) != delivery.entry.partition
                or delivery.position <= layout[1]
            ):
                yield delivery


def _is_tick(delivery: Delivery) -> bool:
    """It tells only of the time, which no restore takes back."""
    message = delivery.message
    return message is not None and message.id == tick_id(delivery.group.stream.name, message)
