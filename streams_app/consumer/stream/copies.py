"""Store events ahead of their turn, without passing the pending entries of their keys."""

from collections.abc import Container, Iterator, Sequence
from itertools import takewhile

from streams_app.broker import GroupReader
from streams_app.consumer.delivery import Delivery
from streams_app.core.entries import to_position


def pending_of_keys(
    reader: GroupReader, held: Sequence[Delivery], keys: Container[bytes], through: int
) -> Iterator[list[Delivery]]:
    """Pages of one partition's PEL: what waits here, and copies of all that is in use.

    A stored copy runs only once its entry has left the PEL, and is then usually a duplicate.
    """
    own, group = {delivery.entry.id: delivery for delivery in held}, held[0].group
    for page in reader.pending_pages(held[0].entry.partition):
        infos = list(takewhile(lambda info: to_position(info.entry.id) <= through, page))
        deliveries = []
        for entry, consumer, *_ in infos:
            is_own = entry.id in own and consumer == reader.consumer
            delivery = own[entry.id] if is_own else Delivery(group, entry, upgrades=False)
            delivery.holder = "" if is_own else consumer
            if not entry.fields or delivery.key in keys:
                deliveries.append(delivery)
        yield deliveries
        if len(infos) < len(page):
            return
