"""Account for the events that Redis holds of other producers, from one group's records."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from streams_app.audit.ledger import HOLES, ON_ITS_WAY, own_dedup_rows, verdict_of, was_subscribed
from streams_app.broker import Broker, StreamKey
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.stored import held, owed
from streams_app.consumer.stored.key_history import Sent
from streams_app.consumer.stored.owed import Verdict
from streams_app.core.declarations import Group
from streams_app.db import catalog
from streams_app.db.inbox import Processed
from streams_app.outbox.progress import Progress


class Page(NamedTuple):
    counts: Counter[str]
    holes: dict[Delivery, Sent]
    processed: list[tuple[Delivery, Sent, Processed]]


class OtherProducers:
    def __init__(self, broker: Broker, group: Group) -> None:
        self.group = group
        self.keys = held.keys_of(broker, group)
        self.reader = held.Reader(group)
        self.record = catalog.group_record(*group.stored_as).exclude(registered_at=None).first()
        self.oldest: datetime | None = None
        self.too_old = 0
        """How many have no outcome on record, but may have outlived it."""
        self._forgotten_before = held.forgotten_before(group)
        self._seen: set[int] = set()

    def pages(self) -> Iterator[Page]:
        for key in self.keys if self.record else ():
            done, began_after = self._reach(key)
            for entries in key.pages():
                if found := self._without_copies(self.reader.read(key, entries)):
                    yield self._account(found, done, began_after)

    def _reach(self, key: StreamKey) -> tuple[int, int]:
        """Up to where an event must have an outcome, and after where the group began."""
        state, progress = key.inspect(), Progress([self.group], [key.partition])
        at = progress.corrected(key.partition, state).groups.get(self.group.stored_name)
        row = progress.checkpoint(self.group, key.partition)
        return (at.acknowledged, row.began_after) if at and row else (0, 0)

    def _without_copies(self, found: dict[Delivery, Sent]) -> dict[Delivery, Sent]:
        each = {int(delivery.identity[:16], 16): delivery for delivery in reversed(found)}
        new = each.keys() - self._seen
        self._seen |= new
        return {each[name]: found[each[name]] for name in reversed(each) if name in new}

    def _account(self, found: dict[Delivery, Sent], done: int, began_after: int) -> Page:
        assert self.record is not None
        page, verdicts = (
            Page(Counter(), {}, []),
            owed.judge(list(found), owed.subscription_of(self.group)),
        )
        unclear = [d for d in found if verdicts[d] in (Verdict.APPLIED, Verdict.OWED)]
        applied = own_dedup_rows(self.group, unclear)
        for delivery, sent in found.items():
            self.oldest, verdict = min(self.oldest or sent.time, sent.time), str(verdicts[delivery])
            if row := applied.get(sent.event_id):
                verdict = verdict_of(row.attempt)
                page.processed.append((delivery, sent, row))
            elif verdict != Verdict.OWED:
                pass
            elif sent.id > done:
                verdict = ON_ITS_WAY
            elif sent.id <= began_after or not was_subscribed(
                self.record, sent.type, sent.position
            ):
                verdict = Verdict.SKIPPED
            elif sent.created_at < self._forgotten_before:
                self.too_old += 1
                continue
            else:
                verdict, page.holes[delivery] = HOLES, sent
            page.counts[verdict] += 1
        return page
