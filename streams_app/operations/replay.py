"""Give a group a time range again: from the outbox, and other producers' events from Redis."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime

from streams_app.audit.ledger import ledgers
from streams_app.broker import Broker, StreamKey
from streams_app.consumer import dedup
from streams_app.consumer.stored import held, regrouping
from streams_app.consumer.stored.held import Held, forgotten_before
from streams_app.consumer.stored.key_history import Key, Sent
from streams_app.consumer.stored.requeue import QUEUED, Request, requeue
from streams_app.core.declarations import Group
from streams_app.core.entries import Entry
from streams_app.db import paging
from streams_app.db.aliases import outbox_aliases
from streams_app.models import OutboxEvent
from streams_app.operations.actions import Action

FORGOTTEN = "too old to tell"


def action_for(group: object, since: datetime, request: Request, actor: str) -> Action:
    name = "reapply range" if request.reapply else "replay range"
    until = request.until.isoformat() if request.until else "now"
    detail = f"group {group} from {since.isoformat()} to {until}"
    return Action(actor, f"{name} out of order" if request.out_of_order else name, detail)


class Replay:
    def __init__(self, broker: Broker, group: Group, since: datetime, request: Request) -> None:
        self.group = group
        self.since = since
        self.request = request
        self.ledgers = ledgers(broker, group, outbox_aliases())
        self.held = Held(broker, group)
        self.counts = Counter[str]()
        """Those of `requeue`, and `FORGOTTEN`."""

    def _is_in_range(self, time: datetime) -> bool:
        return self.since <= time <= (self.request.until or time)

    def _from_outboxes(self) -> Iterator[Sent]:
        for ledger in self.ledgers:
            passed, outbox = ledger.passed(), OutboxEvent.objects.using(ledger.alias)
            for page in paging.pages(ledger.rows, "position", "time", size=500):
                at = {row_id: at for at, row_id, time in page if self._is_in_range(time)}
                for sent in Sent.all_of(self.group, outbox.filter(id__in=at)):
                    yield sent._replace(is_on_its_way=at[sent.id] > passed)

    def _from_redis(self) -> Iterator[Sent]:
        forgotten, each = forgotten_before(self.group), self.held.events.values()
        wanted = [sent for own in each for sent in own.values() if self._is_in_range(sent.time)]
        old = [sent for sent in wanted if sent.created_at < forgotten]
        unknown = self._keys_of_compacted(old) if self.request.reapply else {s.key for s in old}
        for sent in wanted:
            if sent.created_at < forgotten and sent.key in unknown:
                self.counts[FORGOTTEN] += 1
            else:
                yield sent

    def _keys_of_compacted(self, events: list[Sent]) -> set[Key]:
        """Such a row cannot tell the event that was applied from its duplicates."""
        keys = set()
        for chunk in held.load(self.group, events):
            dedup.prepare(chunk)
            records = dedup.find(list(chunk)).items()
            keys |= {chunk[delivery].key for delivery, applied in records if not applied.event_id}
        return keys

    def steps(
        self, actor: str, parcel: Iterable[tuple[StreamKey, list[Entry]]] = ()
    ) -> Iterator[None]:
        """Do it, with a pause after each part."""
        group, request, action = self.group, self.request, None
        if not request.dry_run:
            action = action_for(group, self.since, request, actor)
            regrouping.regroup(group)
        for key, page in parcel:
            self.held.add(key, page)
            yield
        yield from self.held.read_on()
        events = [*self._from_outboxes(), *self._from_redis()]
        for part in requeue(group, events, request, self.held):
            self.counts += part
            if action and part[QUEUED]:
                action.add(part[QUEUED])
            yield

    def oldest_in_outbox(self) -> datetime | None:
        firsts = (one.rows.order_by("position").values_list("time")[:1] for one in self.ledgers)
        return min((time for first in firsts for (time,) in first), default=None)

    def oldest_in_redis(self) -> datetime | None:
        """Of other producers' events."""
        return min(
            (s.time for own in self.held.events.values() for s in own.values()), default=None
        )
