"""Switch one guarantee off, to show that the checker notices."""

from streams_app.consuming import lines, receipts
from streams_app.consuming.consumer import Consumer
from streams_app.publishing.lane import LaneWriter


def dedup():
    receipts.write = lambda *args, **kwargs: True


def ordering():
    already_stored = lines.already_stored
    Consumer._runnable = lambda self: self.hand.deliveries()
    lines.already_stored = lambda deliveries: (already_stored(deliveries)[0], set())


def recovery():
    LaneWriter.anchors = []
    LaneWriter.inspect = lambda self: self.key.inspect()
