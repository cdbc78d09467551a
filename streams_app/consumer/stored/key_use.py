"""Whether an event that has come back to the front of its queue has its key to itself.

A later event may have started before it came back, from Redis or from the same queue.
"""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

from django.db import connections
from django.db.models import Q, QuerySet

from streams_app.consumer.stored import key_history
from streams_app.consumer.stored.key_history import Key
from streams_app.consumer.stored.transitions import rows_on, with_ids
from streams_app.core.codec import scoped_key
from streams_app.core.declarations import Group
from streams_app.db.clock import DatabaseNow
from streams_app.db.inbox import Queued
from streams_app.models.inbox import Phase, in_phase

_MOST_REMEMBERED = 10_000


class Pel(Protocol):
    """What a claim needs to know of the group's pending entries."""

    def still_pending(self, partition: int, ids: Sequence[str]) -> set[str]: ...
    def pending_of(self, keys: Collection[bytes]) -> dict[bytes, set[tuple[int, str]]]: ...


def locked(rows: QuerySet[Any]) -> QuerySet[Any]:
    can_skip = connections[rows.db].features.has_select_for_update_skip_locked
    return rows.select_for_update(skip_locked=can_skip)


class KeyUse:
    def __init__(self, group: Group, pel: Pel) -> None:
        self.group = group
        self.pel = pel
        self._awaited: dict[tuple[int, int], set[tuple[int, str]]] = {}
        """By row and version. An entry that is read later finds the queue, and joins it."""

    def free(self, firsts: Sequence[Queued]) -> dict[int, Key]:
        """The keys of those that have, by row. Call this in the transaction that locked them."""
        alias, in_use = self.group.options.using, self._queues_in_use(firsts)
        names = ("version", "queue", "key", "key_hash", "tenant")
        rows = with_ids(alias, [row.id for row in firsts]).only(*names)
        keys = {row: scoped_key(self.group.stream, row.key, row.tenant or "") for row in rows}
        pending, found = self.pel.pending_of(set(keys.values())), {}
        if len(self._awaited) > _MOST_REMEMBERED:
            self._awaited.clear()
        for row, key in keys.items():
            entries = pending.get(key, set()) if key else set()
            if entries := entries & self._awaited.pop((row.id, row.version), entries):
                self._awaited[row.id, row.version] = entries
            elif row.queue not in in_use:
                found[row.id] = key_history.key_of(self.group, row)
        return found

    def _queues_in_use(self, firsts: Sequence[Queued]) -> set[int]:
        """Another of their rows is claimed, or locked by a worker that is about to claim it."""
        rows = rows_on(self.group.options.using).filter(active_queue__in=[r.queue for r in firsts])
        others = rows.exclude(id__in=[row.id for row in firsts])
        is_due = in_phase(Phase.SCHEDULED, Phase.CLAIMED)
        is_claimed = Q(claim_expires_at__gt=DatabaseNow())
        idle = set(locked(others.filter(is_due).exclude(is_claimed)).values_list("id", flat=True))
        found = others.filter(is_due).values_list("id", "queue")
        return {queue for row_id, queue in found if row_id not in idle}
