"""Find the pending entries of every stream and group."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from django.utils.translation import gettext as _

from streams_app.broker import Broker, GroupReader, StreamKey
from streams_app.broker.groups import BYTES_PER_READ
from streams_app.broker.streams import PendingInfo
from streams_app.core.declarations import registry
from streams_app.core.message import Message
from streams_app.errors import GroupMissing, Refused
from streams_app.operations import payloads
from streams_app.operations.selection import spellings
from streams_app.operations.status import all_streams

_PAGE = 200


class Address(NamedTuple):
    stream: str
    partition: int
    group: str
    entry_id: str = ""

    @property
    def label(self) -> str:
        return registry.label(self.stream, self.group)

    def reader(self, broker: Broker, consumer: str = "") -> GroupReader:
        return GroupReader(broker, registry.options_of(self.stream), self.group, consumer)


class Pending(NamedTuple):
    address: Address
    info: PendingInfo

    @property
    def message(self) -> Message | None:
        return payloads.read(self.address.stream, self.info.entry)


def read(
    broker: Broker, where: Address, start: str = "-", idle: float = 0, consumer: str = ""
) -> Iterator[Pending]:
    """One group's entries on one partition, oldest first."""
    key = StreamKey(broker, where.stream, where.partition)
    try:
        while infos := key.pending(
            where.group, start, _PAGE, idle, consumer, most_bytes=BYTES_PER_READ
        ):
            yield from (Pending(where._replace(entry_id=info.entry.id), info) for info in infos)
            start = f"({infos[-1].entry.id}"
    except GroupMissing:
        return


def find(broker: Broker, address: Address) -> Pending:
    is_known = address.partition in all_streams().get(address.stream, ())
    found = next(read(broker, address, address.entry_id), None) if is_known else None
    if found is None or found.address != address:
        raise Refused(_("Entry %(entry)s is no longer pending.") % {"entry": address.entry_id})
    return found


def _is_typed_as(typed: str, *names: str) -> bool:
    wanted = {spelling.casefold() for spelling in spellings(typed)}
    return not typed or any(name.casefold() in wanted for name in names)


@dataclass(frozen=True)
class Search:
    """Names match in any case. A group may be "stream/group", and a consumer a worker's name."""

    broker: Broker
    stream: str = ""
    group: str = ""
    consumer: str = ""
    idle: float = 0
    q: str = ""
    """A business ID, key, type, event ID or entry ID."""

    def _holders(self) -> Iterator[tuple[Address, dict[str, int]]]:
        """Each group and partition, with the number that each matching consumer holds."""
        for stream, partitions in all_streams().items():
            for partition in sorted(partitions) if self.stream in ("", stream) else ():
                groups = StreamKey(self.broker, stream, partition).inspect().groups
                for name in sorted(name for name, state in groups.items() if state.pending):
                    where, shown = (
                        Address(stream, partition, name),
                        registry.shown_name(stream, name),
                    )
                    if not _is_typed_as(self.group, name, shown, where.label):
                        continue
                    held = where.reader(self.broker).consumers(partition)
                    if held := {n: count for n, count in held.items() if self._is_holder(n)}:
                        yield where, held

    def _is_holder(self, consumer: str) -> bool:
        return _is_typed_as(self.consumer, consumer)

    def _is_about(self, entry: Pending) -> bool:
        if not self.q:
            return True
        names = [entry.address.entry_id, *(message[:4] if (message := entry.message) else ())]
        return not spellings(self.q).isdisjoint(names)

    def entries(self, after: Address | None = None) -> Iterator[Pending]:
        for where, held in self._holders():
            if after is None or where[:3] >= after[:3]:
                start = f"({after.entry_id}" if after and where[:3] == after[:3] else "-"
                only = next(iter(held)) if self.consumer and len(held) == 1 else ""
                for entry in read(self.broker, where, start, self.idle, only):
                    if self._is_holder(entry.info.consumer) and self._is_about(entry):
                        yield entry

    def count(self, most: int) -> tuple[int, bool]:
        """Return the number, and whether counting stopped there."""
        if not self.q and not self.idle:
            return sum(sum(held.values()) for _, held in self._holders()), False
        count = sum(1 for _ in islice(self.entries(), most + 1))
        return min(count, most), count > most
