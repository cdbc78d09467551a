"""Find the entries in flight that no earlier entry of their key is holding up.

Redis hands entries out in ID order, so an earlier one is either acknowledged or pending: the PEL
is the lock table.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from streams_app.broker import GroupReader
from streams_app.broker.groups import RELEASED, Summary
from streams_app.consumer.delivery import Delivery
from streams_app.core.entries import id_order

_FIRST_PAGE, _LARGEST_PAGE = 16, 1000
_MOST_REMEMBERED = 10_000


class Pending(NamedTuple):
    entry_id: str
    ours: bool
    key: bytes | None = b""
    """Of an entry that is not ours. None if it was deleted, and so might have had any key."""
    released: bool = False


class Order(NamedTuple):
    ready: list[Delivery]
    lost: list[Delivery]
    """No longer pending with this consumer."""
    blocker: Pending | None = None
    """The earliest entry that holds any of the others up."""
    waits_for_released: bool = False


def order(held: Sequence[Delivery], pel: Iterable[Pending], enough: int) -> Order:
    """Both are of one partition, oldest first. The PEL is read only as far as it matters."""
    unseen = {delivery.entry.id: delivery for delivery in held}
    undecided = Counter(delivery.key for delivery in held)
    ready, lost, blockers = list[Delivery](), list[Delivery](), list[Pending]()
    stopped_at = None
    for pending in pel:
        delivery = unseen.pop(pending.entry_id, None)
        if delivery and not pending.ours:
            lost.append(delivery)
        if delivery and pending.ours:
            if (key := delivery.key) in undecided:
                ready.append(delivery)
                undecided[key] -= 1
                if not undecided[key]:
                    del undecided[key]
        elif pending.key is None:
            blockers.append(pending)
            undecided.clear()
        elif pending.key and undecided.pop(pending.key, 0):
            blockers.append(pending)
        if not undecided or len(ready) == enough:
            stopped_at = id_order(pending.entry_id)
            break
    lost += takewhile(lambda d: not stopped_at or d.place[1:] < stopped_at, unseen.values())
    released = any(blocker.released for blocker in blockers)
    return Order(ready, lost, next(iter(blockers), None), released)


class PendingAhead:
    """Reads one consumer's PEL for `order`, at a cost to Redis that does not grow with waiting."""

    def __init__(self, reader: GroupReader) -> None:
        self.reader = reader
        self._keys: dict[int, dict[str, bytes | None]] = {}

    def forget(self) -> None:
        """After a failover, an ID can belong to another event."""
        self._keys.clear()

    def order(self, held: Sequence[Delivery], summary: Summary, enough: int) -> Order:
        partition = held[0].entry.partition
        only_these = (len(held), len(held), held[0].entry.id, held[-1].entry.id)
        if summary[:4] == only_these or not held[0].group.options.ordered:
            self._keys.pop(partition, None)
            return Order(list(held[:enough]), [])
        return order(held, self._walk(partition, held), enough)

    def _walk(self, partition: int, held: Sequence[Delivery]) -> Iterator[Pending]:
        held_ids, me = {delivery.entry.id for delivery in held}, self.reader.consumer
        keys, start, count = self._keys.setdefault(partition, {}), "-", _FIRST_PAGE
        if len(keys) > _MOST_REMEMBERED:
            keys.clear()
        while True:
            page = self.reader.owners(partition, start, held[-1].entry.id, count)
            others = dict.fromkeys(id_ for id_, owner in page if owner != me or id_ not in held_ids)
            unknown, at_once = (id_ for id_ in others if id_ not in keys), 1
            for entry_id, owner in page:
                if entry_id not in others:
                    yield Pending(entry_id, True)
                    continue
                # Redis copies a whole entry to find its key, and often the first one decides.
                if entry_id not in keys:
                    keys |= self.reader.order_keys(partition, list(islice(unknown, at_once)))
                    at_once *= 8
                # A deleted entry cannot be claimed, so whoever has it in flight may complete it.
                key = keys[entry_id]
                yield Pending(
                    entry_id, key is None and entry_id in held_ids, key, owner == RELEASED
                )
            if len(page) < count:
                return
            start, count = f"({page[-1][0]}", min(count * 8, _LARGEST_PAGE)
