"""How producers wake the relay.

The notifier is a short stream that exists only while a relay keeps it alive, so one command both
adds a notice and tells whether anyone listens. Unlike Pub/Sub it needs nothing special from
Cluster, Sentinel or an ACL.
"""

from collections.abc import Iterable

from streams_app.broker.connection import Broker
from streams_app.broker.streams import FIRST_ID, block_milliseconds, to_text
from streams_app.conf import get_settings
from streams_app.core.hashing import hash128

QUIET_FOR = 0.02
"""A busy producer says so, and is then quiet for this long. The relay looks again by itself."""
_LIFETIME_MS = 10_000


class Notifier:
    def __init__(self, database_name: object) -> None:
        outbox = hash128(str(database_name).encode())[:12]
        self.key = f"{get_settings().key_prefix}streams_app:wake:{outbox}"
        self._last_heard = FIRST_ID

    def notify(self, broker: Broker, streams: Iterable[str], busy: bool = False) -> bool:
        notice = ("busy" if busy else "now", " ".join(streams))
        command = ("XADD", self.key, "NOMKSTREAM", "MAXLEN", "~", 100, "*", *notice)
        return broker.call(self.key, *command) is not None

    def keep_alive(self, broker: Broker) -> None:
        if broker.run("keep_key", [self.key], _LIFETIME_MS):
            self._last_heard = FIRST_ID

    def listen(self, broker: Broker, wait: float) -> tuple[set[str], set[str]]:
        """The streams to look at now, and after `QUIET_FOR`. Waits up to `wait` seconds."""
        block = ("BLOCK", block_milliseconds(wait)) if wait > 0 else ()
        reply = broker.call(self.key, "XREAD", *block, "STREAMS", self.key, self._last_heard)
        now: set[str] = set()
        later: set[str] = set()
        for notice_id, (kind, names) in reply[0][1] if reply else ():
            (later if kind == b"busy" else now).update(to_text(names).split())
            self._last_heard = notice_id.decode()
        return now, later
