"""The pending entries of every stream and group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from django.db import transaction
from django.utils.translation import gettext as _

from streams_app.broker import Broker, GroupReader, StreamKey
from streams_app.broker.streams import PendingInfo
from streams_app.consumer.checkpoints import Checkpoints
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.ordering import PendingAhead
from streams_app.consumer.outboxes import Outboxes
from streams_app.core.declarations import registry
from streams_app.core.message import Message
from streams_app.errors import GroupChanged, GroupMissing, GroupRefused, Refused
from streams_app.operations import payloads
from streams_app.operations.actions import Action
from streams_app.operations.status import all_streams
from streams_app.operations.waiting import make_dead_letter


class Address(NamedTuple):
    stream: str
    partition: int
    group: str
    entry_id: str

    def __str__(self) -> str:
        return f"{self.label} {self.entry_id}"

    @property
    def label(self) -> str:
        return registry.label(self.stream, self.group)


@dataclass(frozen=True)
class Pending:
    address: Address
    info: PendingInfo
    message: Message | None


def _groups_with_pending(broker: Broker, stream: str, group: str) -> Iterator[Address]:
    for name, partitions in all_streams().items():
        for partition in sorted(partitions) if stream in ("", name) else ():
            groups = StreamKey(broker, name, partition).inspect().groups
            for found in sorted(groups):
                if groups[found].pending and group in ("", found, registry.shown_name(name, found)):
                    yield Address(name, partition, found, "")


def _read(
    broker: Broker, where: Address, start: str, count: int, idle: float = 0, consumer: str = ""
) -> list[Pending]:
    key = StreamKey(broker, where.stream, where.partition)
    try:
        infos = key.pending(where.group, start, count, idle, consumer)
    except GroupMissing:
        return []
    return [
        Pending(
            where._replace(entry_id=info.entry.id), info, payloads.read(where.stream, info.entry)
        )
        for info in infos
    ]


def page(
    broker: Broker,
    *,
    stream: str = "",
    group: str = "",
    consumer: str = "",
    idle: float = 0,
    after: Address | None = None,
    size: int = 50,
) -> tuple[list[Pending], bool]:
    """Return up to `size` entries, and whether there are more."""
    found: list[Pending] = []
    for where in _groups_with_pending(broker, stream, group):
        if after is None or where[:3] >= after[:3]:
            start = f"({after.entry_id}" if after and where[:3] == after[:3] else "-"
            found += _read(broker, where, start, size + 1 - len(found), idle, consumer)
            if len(found) > size:
                break
    return found[:size], len(found) > size


def find(broker: Broker, address: Address) -> Pending:
    found = _read(broker, address, address.entry_id, 1) if address.stream in all_streams() else []
    if not found or found[0].address != address:
        raise Refused(_("Entry %(entry)s is no longer pending.") % {"entry": address.entry_id})
    return found[0]


def _reader(broker: Broker, pending: Pending) -> GroupReader:
    address = pending.address
    stream = registry.options_of(address.stream)
    return GroupReader(broker, stream, address.group, pending.info.consumer)


def release(broker: Broker, address: Address, actor: str) -> None:
    """Let a live worker take the entry now. It counts as redelivered, as it may have started."""
    pending = find(broker, address)
    action = Action(actor, "release", f"pending entry {address} from {pending.info.consumer}")
    if not _reader(broker, pending).release(address.partition, [address.entry_id], started=True):
        raise Refused(_("The entry has just changed hands, or was deleted from the stream."))
    action.done(1)


def move_to_dead_letters(broker: Broker, address: Address, actor: str) -> None:
    pending = find(broker, address)
    group = registry.find_group(address.stream, address.group)
    if group is None:
        raise Refused(_("This group belongs to another service, which keeps its own dead letters."))
    reader, delivery = _reader(broker, pending), Delivery(group, pending.info.entry)
    reader.serve([address.partition])
    checkpoints = Checkpoints(group, reader, Outboxes(group))
    try:
        checkpoints.establish()
    except (GroupChanged, GroupRefused) as error:
        raise Refused(str(error) or _("The group has just changed. Try again.")) from error
    find(broker, address)  # Unless that has rewound the group.
    order = PendingAhead(reader).order([delivery], reader.summary(address.partition), 1)
    if group.options.strict is not False and order.blocker:
        raise Refused(_("An earlier entry for this key is pending. Deal with that one first."))
    action = Action(actor, "move to dead letters", f"pending entry {address}")
    make_dead_letter(delivery, action.actor)
    action.done(1)

    def acknowledge() -> None:
        note = checkpoints.commit([address.partition])[address.partition]
        checkpoints.acknowledge(reader, address.partition, [address.entry_id], note)

    # Under ATOMIC_REQUESTS the dead letter is not safe until the request commits.
    transaction.on_commit(acknowledge, using=group.options.using)
