"""How producers wake the relay.

The doorbell is a short stream that exists only while a relay keeps it alive, so one command both
rings it and tells whether anyone listens. Unlike Pub/Sub it needs nothing special from Cluster,
Sentinel or an ACL.
"""

from collections.abc import Iterable

from streams_app.broker.connection import Broker
from streams_app.broker.streams import FIRST_ID, block_milliseconds, to_text
from streams_app.conf import get_settings
from streams_app.hashing import hash128

_LIFETIME_MS = 10_000


class Doorbell:
    def __init__(self, database_name: object) -> None:
        outbox = hash128(str(database_name).encode())[:12]
        self.key = f"{get_settings().key_prefix}streams_app:wake:{outbox}"
        self._last_heard = FIRST_ID

    def ring(self, broker: Broker, streams: Iterable[str]) -> bool:
        command = ("XADD", self.key, "NOMKSTREAM", "MAXLEN", "~", 100, "*", "s", " ".join(streams))
        return broker.call(self.key, *command) is not None

    def keep_alive(self, broker: Broker) -> None:
        if broker.run("doorbell", self.key, _LIFETIME_MS):
            self._last_heard = FIRST_ID

    def listen(self, broker: Broker, wait: float) -> set[str]:
        """The streams that were rung for since the last call, waiting up to `wait` seconds."""
        block = ("BLOCK", block_milliseconds(wait)) if wait > 0 else ()
        reply = broker.call(self.key, "XREAD", *block, "STREAMS", self.key, self._last_heard)
        if not reply:
            return set()
        rings = reply[0][1]
        self._last_heard = rings[-1][0].decode()
        return {name for _, fields in rings for name in to_text(fields[1]).split()}
