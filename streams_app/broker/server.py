"""What the Redis servers say of their own configuration."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from streams_app.broker.connection import Broker
from streams_app.errors import BrokerError, BrokerMisconfigured, BrokerUnavailable

OLDEST_VERSION = (6, 2)


@dataclass(frozen=True)
class ServerInfo:
    eviction_policy: str | None
    append_only: bool | None
    memory_used: float = 0
    """As a share of `maxmemory`."""
    version: tuple[int, ...] = ()


class NodeSize(NamedTuple):
    """The most that one node of a stream holds."""

    bytes: float = 4096
    entries: float = 100


def node_size(broker: Broker, key: str) -> NodeSize:
    """Redis's defaults, if it will not say."""
    try:
        replies = [
            broker.call(key, "CONFIG", "GET", f"stream-node-max-{n}") for n in NodeSize._fields
        ]
    except BrokerUnavailable:
        raise
    except BrokerError:
        return NodeSize()
    return (
        NodeSize(*(int(reply[1]) or math.inf for reply in replies)) if all(replies) else NodeSize()
    )


def run_id(broker: Broker, key: str) -> str:
    """It changes with every restart or failover. Empty if the server will not say."""
    try:
        return _parse_info(broker.call(key, "INFO", "server")).get("run_id", "")
    except BrokerUnavailable:
        raise
    except BrokerError:
        return ""


def _parse_info(reply: bytes) -> dict[str, str]:
    return dict(line.split(":", 1) for line in reply.decode().splitlines() if ":" in line)


def ping(broker: Broker) -> None:
    broker.call("", "PING")


def require_suitable(broker: Broker, keys: Iterable[str]) -> None:
    """Raise `BrokerMisconfigured` for what waiting would not mend."""
    ping(broker)
    for version in (info.version for info in describe_servers(broker)):
        if version and version < OLDEST_VERSION:
            raise BrokerMisconfigured(
                "This Redis is version {}.{}, which lacks stream commands that came with {}.{}. "
                "Upgrade it. On Azure, choose Azure Managed Redis.".format(
                    *version, *OLDEST_VERSION
                )
            )
    for key in keys:  # A Cluster's node sends us elsewhere for a key that is not its own.
        try:
            broker.call(key, "EXISTS", key)
        except BrokerMisconfigured:
            raise
        except BrokerError:  # The stream's own threads will report it.
            return


def describe_servers(broker: Broker) -> list[ServerInfo]:
    """Managed hosts often forbid CONFIG, so this asks INFO. None means that it would not say."""
    try:
        replies = broker.call_each_primary("INFO")
    except BrokerUnavailable:
        raise
    except BrokerError:
        return [ServerInfo(None, None)]
    servers = []
    for info in map(_parse_info, replies):
        append_only = info["aof_enabled"] == "1" if "aof_enabled" in info else None
        limit = int(info.get("maxmemory", 0))
        used = int(info.get("used_memory", 0)) / limit if limit else 0
        version = tuple(map(int, re.findall(r"\d+", info.get("redis_version", ""))[:2]))
        servers.append(ServerInfo(info.get("maxmemory_policy"), append_only, used, version))
    return servers
