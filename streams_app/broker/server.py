"""What the Redis servers say of their own configuration."""

from dataclasses import dataclass

from streams_app.broker.connection import Broker
from streams_app.errors import BrokerError, BrokerUnavailable


@dataclass(frozen=True)
class ServerInfo:
    eviction_policy: str | None
    append_only: bool | None
    memory_used: float = 0
    """As a share of `maxmemory`."""


def ping(broker: Broker) -> None:
    broker.call("", "PING")


def describe_servers(broker: Broker) -> list[ServerInfo]:
    """Managed hosts often forbid CONFIG, so this asks INFO. None means that it would not say."""
    try:
        replies = broker.call_each_primary("INFO")
    except BrokerUnavailable:
        raise
    except BrokerError:
        return [ServerInfo(None, None)]
    servers = []
    for reply in replies:
        info = dict(line.split(":", 1) for line in reply.decode().splitlines() if ":" in line)
        append_only = info["aof_enabled"] == "1" if "aof_enabled" in info else None
        limit = int(info.get("maxmemory", 0))
        used = int(info.get("used_memory", 0)) / limit if limit else 0
        servers.append(ServerInfo(info.get("maxmemory_policy"), append_only, used))
    return servers
