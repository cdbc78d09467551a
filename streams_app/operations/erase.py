"""Remove a key's payloads from our tables and from Redis."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db import transaction
from django.db.models import F, QuerySet
from django.db.models.lookups import Exact
from django.utils.crypto import salted_hmac

from streams_app.broker import Broker, KeyState, StreamKey
from streams_app.consumer import key_queue
from streams_app.core import clock, codec
from streams_app.core.chunks import in_chunks
from streams_app.core.declarations import matches, registry
from streams_app.core.entries import to_entry_id, to_position
from streams_app.core.hashing import hash64
from streams_app.db import catalog
from streams_app.db.aliases import candidate_aliases, has_table, home_alias, outbox_aliases
from streams_app.errors import Refused
from streams_app.models import ActionSubject, FailedEvent, Lane, OutboxEvent, ProcessedEvent
from streams_app.models.fields import TENANT
from streams_app.operations import actions, payloads, tail
from streams_app.operations.actions import Action
from streams_app.operations.status import all_streams

ERASED = "(erased)"
_PASSES, _TIME_TO_LAND = 5, 1.0
State, Stored = OutboxEvent.State, FailedEvent.State


class Unapplied(NamedTuple):
    group: str
    type: str
    event_id: str
    state: str


@dataclass
class Findings:
    counts: Counter[str] = field(default_factory=Counter)
    """By table or Redis key."""
    unapplied: dict[tuple[str, str], Unapplied] = field(default_factory=dict)

    def owe(self, stream: str, group: str, event_type: str, event_id: str, state: str) -> None:
        one = Unapplied(registry.label(stream, group), event_type, event_id, state)
        self.unapplied.setdefault((one.group, event_id), one)


class Eraser:
    def __init__(self, broker: Broker, key: str, streams: Sequence[str], tenant: str = "") -> None:
        """With no `streams`, it covers all."""
        self.broker = broker
        self.key = key
        self.tenant = tenant
        self.streams = [name for stream in streams for name in (stream, f"{stream}:dlq")]
        # Asked first, so that a database that is down is an error and not left out.
        self.aliases = [alias for alias in candidate_aliases() if has_table(alias)]
        self.aliases = [alias for alias in outbox_aliases() if alias in self.aliases]
        self._records = list(catalog.group_records())

    def other_tenants(self) -> list[str]:
        """Some of those that have the same key, which may be another person's."""
        found = {
            tenant
            for alias in self.aliases
            for model in (OutboxEvent, FailedEvent, ProcessedEvent)
            for tenant in self._of_key(model, alias).values_list(TENANT, flat=True).distinct()[:10]
        }
        return sorted(found - {self.tenant, ""})

    def _rows(self, model: Any, alias: str) -> "QuerySet[Any]":
        return self._of_key(model, alias).filter(Exact(TENANT, self.tenant))

    def _of_key(self, model: Any, alias: str) -> "QuerySet[Any]":
        rows = model._base_manager.using(alias).filter(key_hash=hash64(self.key))
        rows = rows.filter(stream__in=self.streams) if self.streams else rows
        return rows.exclude(business_id=ERASED)

    def _entries(self) -> Iterator[tuple[str, StreamKey, list[tuple[int, str, str]]]]:
        """For each Redis key, the position, type and event ID of the entries. It reads them all."""
        for stream, partitions in all_streams().items():
            options = registry.options_of(stream)
            for partition in partitions if not self.streams or stream in self.streams else ():
                key, found = StreamKey(self.broker, stream, partition), []
                for entry in tail.between([key], "-", "+"):
                    if codec.order_key(options, entry) == codec.scoped_key(self.key, self.tenant):
                        message = payloads.read(stream, entry)
                        names = (message.type, message.id) if message else ("", entry.id)
                        found.append((to_position(entry.id), *names))
                if found:
                    yield stream, key, found

    def _readers(self, stream: str, event_type: str) -> list[str]:
        """Another service's group may want anything."""
        return [
            record.name
            for record in self._records
            if record.stream == stream
            and (not record.registered_at or matches(event_type, record.subscriptions))
        ]

    def _owe_entry(
        self,
        found: Findings,
        stream: str,
        key: StreamKey,
        state: KeyState,
        entry: tuple[int, str, str],
    ) -> None:
        position, event_type, event_id = entry
        for name in self._readers(stream, event_type):
            at = state.groups.get(name)
            if at is None or position > to_position(at.last_delivered):
                found.owe(stream, name, event_type, event_id, "unread")
            elif position > at.acknowledged and key.call(
                "XPENDING", name, *[to_entry_id(position)] * 2, 1
            ):
                found.owe(stream, name, event_type, event_id, "pending")

    def find(self) -> Findings:
        found, in_redis = Findings(), set[str]()
        for stream, key, entries in self._entries():
            found.counts[f"Redis key {key.name}"], state = len(entries), key.inspect()
            for entry in entries:
                self._owe_entry(found, stream, key, state, entry)
                in_redis.add(entry[2])
        for alias in self.aliases:
            for model in (OutboxEvent, FailedEvent, ProcessedEvent):
                found.counts[f"{model._meta.db_table} on {alias}"] = self._rows(
                    model, alias
                ).count()
            marks = {(c.stream, c.partition): c.mark for c in Lane.objects.using(alias)}
            for row in self._rows(OutboxEvent, alias).defer("data", "previous").iterator():
                is_lost = row.state == State.SENT and row.event_id not in in_redis
                is_lost &= row.position > marks.get((row.stream, row.partition), 0)
                for name in (
                    self._readers(row.stream, row.type) if row.state < State.SENT or is_lost else ()
                ):
                    found.owe(row.stream, name, row.type, row.event_id, "unsent")
            stored = self._rows(FailedEvent, alias).filter(state__in=[Stored.WAITING, Stored.DEAD])
            for *names, state in stored.values_list("stream", "group", "type", "event_id", "state"):
                found.owe(*names, Stored(state).label)  # type: ignore[call-arg]
        named = self._rows(ActionSubject, home_alias())
        found.counts[f"{ActionSubject._meta.db_table} on {named.db}"] = named.count()
        found.counts = +found.counts
        return found

    def erase(self, actor: str, *, force: bool) -> Findings:
        first = found = self.find()
        if found.unapplied and not force:
            return found
        # Whoever has the key and SECRET_KEY can recognise the record; nobody else.
        digest = salted_hmac("streams_app.erase", self.key, algorithm="sha256").hexdigest()[:12]
        action = Action(actor, "erase", f"the key with the digest {digest}")
        for _ in range(_PASSES):
            self._erase_once(action.actor)
            if found.unapplied:  # A relay or a handler may have one in hand, and write it back.
                time.sleep(_TIME_TO_LAND)
            if not (found := self.find()).counts:
                places = ", ".join(f"{n} in {where}" for where, n in first.counts.items())
                action.detail += f": {places}"
                action.add(first.counts.total())
                return first
        raise Refused(
            "Events of this key keep coming. Stop what publishes them, and run this again."
        )

    def _erase_once(self, actor: str) -> None:
        """The tables first: from then on no resend brings an entry back, and no worker runs one."""
        now = clock.now()
        for alias in self.aliases:
            self._rows(OutboxEvent, alias).update(
                key=ERASED,
                business_id=ERASED,
                data="{}",
                previous="",
                attributes=None,
                correlation_hash=None,
                state=State.ERASED,
                partition=0,
                position=now,
            )
            self._erase_stored(alias, actor)
            self._rows(ProcessedEvent, alias).update(business_id=ERASED)
        with transaction.atomic(using=home_alias()):
            named = self._rows(ActionSubject, home_alias())
            action_ids = set(named.values_list("action_id", flat=True))
            named.update(business_id=ERASED)
            actions.rewrite(action_ids)
        for _, key, entries in self._entries():
            groups = key.inspect().groups
            for positions in in_chunks([position for position, *_ in entries]):
                for group in groups:
                    key.call("XACK", group, *map(to_entry_id, positions))
                key.delete(positions)

    def _erase_stored(self, alias: str, actor: str) -> None:
        """Each row stays, so that its event cannot come back."""
        rows = self._rows(FailedEvent, alias)
        queues = list(rows.values_list("line", flat=True).distinct())
        for stream, group in rows.values_list("stream", "group").distinct():
            catalog.handler_states().filter(stream=stream, group=group).update(error=ERASED)
        rows.exclude(state__in=[Stored.RESOLVED, Stored.DISCARDED]).update(
            state=Stored.DISCARDED,
            decided_by=actor,
            version=F("version") + 1,
            line=None,
            due_at=None,
            **key_queue.UNCLAIMED,
        )
        rows.update(
            **dict.fromkeys(["key", "business_id", "error"], ERASED),
            **dict.fromkeys(["edited_fields", "traceback"], ""),
            **dict.fromkeys(["fields", "history"], "[]"),
            updated_at=clock.now(),
        )
        key_queue.promote(alias, queues)
