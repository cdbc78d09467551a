"""Whether workers are using a database server right now.

A promoted replica and a clone look alike from inside. But a clone's original is still at work.
"""

from streams_app.broker.connection import Broker
from streams_app.conf import get_settings
from streams_app.core.notes import Owner

LIFETIME = 5.0


def _key(owner: Owner) -> str:
    return f"{get_settings().key_prefix}streams_app:alive:{owner.token}:{owner.server}"


def announce(broker: Broker, owner: Owner, seconds: float = LIFETIME) -> None:
    broker.run("keep_key", [_key(owner)], int(seconds * 1000))


def is_alive(broker: Broker, owner: Owner) -> bool:
    return bool(broker.call(_key(owner), "EXISTS", _key(owner)))
