"""Switch one guarantee off, to show that the checker notices."""

from streams_app.consumer import dedup as dedup_rows
from streams_app.consumer import key_queue
from streams_app.consumer.ordering import Order, PendingAhead
from streams_app.outbox.cursor import PartitionCursor


def dedup():
    dedup_rows.insert = lambda *args, **kwargs: True


def ordering():
    find = key_queue.find
    PendingAhead.order = lambda self, partition, held, enough: (Order(held[:enough], []), "")
    key_queue.find = lambda deliveries: (find(deliveries)[0], set())


def recovery():
    PartitionCursor.anchors = []
    PartitionCursor.inspect = lambda self: self.key.inspect()
