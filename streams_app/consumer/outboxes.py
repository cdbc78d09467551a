"""The outboxes of this project, as a consumer finds the rows behind its entries."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from django.db import connections

from streams_app.consumer.delivery import Delivery
from streams_app.core import codec
from streams_app.core.declarations import Group
from streams_app.core.entries import Entry, to_entry_id
from streams_app.db import identity
from streams_app.db.aliases import outbox_aliases
from streams_app.db.errors import DATABASE_ERRORS
from streams_app.db.outbox import select_states
from streams_app.models import Lane, OutboxEvent

T = TypeVar("T")
_ERASED = OutboxEvent.State.ERASED.value
_LOOK_AGAIN_AFTER = 60.0


def delivery_of(
    group: Group, row: OutboxEvent, partition: int, position: int, token: str = ""
) -> Delivery:
    """As if the row had come from Redis at that place."""
    origin = token and codec.origin_text(token, row.id)
    fields = row.to_message().to_fields(origin)
    return Delivery(group, Entry(partition, to_entry_id(position), fields))


class Outboxes:
    """An outbox that is down is an outage only if it is known to write the group's stream."""

    def __init__(self, group: Group) -> None:
        self.group = group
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

    def cursor(self, alias: str, partition: int) -> Lane | None:
        rows = Lane.objects.using(alias).filter(stream=self.group.stream.name, partition=partition)
        return rows.first()

    def cursors(self, partition: int) -> Iterator[tuple[str, Lane]]:
        for alias in list(self.tokens()):
            if cursor := self._ask(alias, lambda alias: self.cursor(alias, partition)):
                self._writers.add(alias)
                yield alias, cursor

    def look_up(self, deliveries: Sequence[Delivery]) -> tuple[set[Delivery], set[Delivery]]:
        """Of those that these outboxes sent: which have lost their rows, and which are erased."""
        by_token: dict[str, dict[Delivery, int]] = defaultdict(dict)
        for delivery in deliveries:
            if origin := delivery.origin:
                by_token[origin[0]][delivery] = origin[1]
        gone, erased = set[Delivery](), set[Delivery]()
        for token, rows in by_token.items():
            aliases = self.aliases_of(token)
            # A database that has gone back gives the same row IDs to other events.
            known: dict[str, int] = {}
            for alias in aliases:
                known |= select_states(alias, rows.values())
            if _ERASED in known.values():
                erased.update(d for d in rows if d.message and known.get(d.message.id) == _ERASED)
            missing = [d for d in rows if aliases and d.message and d.message.id not in known]
            for partition in {delivery.entry.partition for delivery in missing}:
                cursors = [self.cursor(alias, partition) for alias in aliases]
                pruned = max((cursor and cursor.pruned_through) or 0 for cursor in cursors)
                here = [delivery for delivery in missing if delivery.entry.partition == partition]
                gone.update(d for d in here if d.position > pruned)
        return gone, erased
