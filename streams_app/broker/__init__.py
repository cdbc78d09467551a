"""The only package that imports `redis`."""

from streams_app.broker.connection import Broker
from streams_app.broker.groups import GroupReader
from streams_app.broker.streams import Anchor, GroupState, KeyState, StreamKey

__all__ = ["Anchor", "Broker", "GroupReader", "GroupState", "KeyState", "StreamKey"]
