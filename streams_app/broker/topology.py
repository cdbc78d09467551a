"""Find the server that holds a key: a single one, a Sentinel's primary or a Cluster's node."""

import inspect
from contextlib import suppress
from typing import Any

from redis import ConnectionPool, RedisCluster, Sentinel, SSLConnection, exceptions
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url
from redis.retry import Retry

from streams_app.conf import Settings, get_settings
from streams_app.core.outages import describe

ERRORS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
_discovered: dict[str, list[tuple[str, int]]] = {}
"""Each Cluster's nodes, by its URL. The one that the URL names may fail for good."""


def _connection_options(timeout: float) -> dict[str, Any]:
    settings = get_settings()
    return {
        **parse_url(settings.redis_url),  # type: ignore[no-untyped-call]
        **settings.redis_options,
        "protocol": 2,
        "decode_responses": False,
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
        # A thread takes one connection for each key that it watches, and never more.
        "max_connections": 2**31,
    }


def option_problem() -> str | None:
    """What redis-py has against the configured options, found without connecting."""
    try:
        options = _connection_options(1)
        if get_settings().cluster:
            if options.get("db") or "path" in options:
                return "A Cluster has only database 0, and no Unix socket."
            # The Cluster client would drop a misspelt option in silence.
            own = inspect.signature(RedisCluster.__init__).parameters
            options = {name: value for name, value in options.items() if name not in own}
            if options.pop("ssl", False):
                options["connection_class"] = SSLConnection
        ConnectionPool(**options).make_connection()
    except (TypeError, ValueError, exceptions.RedisError) as error:
        return f"redis-py does not accept the URL's options or REDIS_OPTIONS: {describe(error)}"
    return None


def _open_cluster(settings: Settings, options: dict[str, Any]) -> Any:
    options.pop("db", None)
    known = [ClusterNode(*address) for address in _discovered.get(settings.redis_url, ())]  # type: ignore[no-untyped-call]
    nodes = [*options.pop("startup_nodes", ()), *known]
    client: Any = RedisCluster(**{"require_full_coverage": False, **options}, startup_nodes=nodes)
    _discovered[settings.redis_url] = [(node.host, node.port) for node in client.get_nodes()]
    return client


def _open_sentinel(settings: Settings, options: dict[str, Any]) -> Any:
    options.pop("host", None)
    options.pop("port", None)
    shared = {
        name: value
        for name, value in options.items()
        if name.startswith(("ssl", "socket_")) or name in ("retry", "protocol")
    }
    sentinel: Any = Sentinel(  # type: ignore[no-untyped-call]
        settings.sentinels, sentinel_kwargs={**shared, **settings.sentinel_options}
    )
    return sentinel.master_for(settings.sentinel_service, **options)


class Topology:
    """Each method gives a node as its name and its pool of connections."""

    def __init__(self, settings: Settings, timeout: float) -> None:
        options = _connection_options(timeout)
        self._client: Any = None
        self._pool: Any = None
        if not (settings.cluster or settings.sentinels):
            self._pool = ConnectionPool(**options)
            return
        if options.pop("connection_class", None) is SSLConnection:
            options["ssl"] = True
        self._client = (_open_cluster if settings.cluster else _open_sentinel)(settings, options)
        self._pool = None if settings.cluster else self._client.connection_pool

    def _cluster_node(self, node: Any) -> tuple[str, Any]:
        return node.name, self._client.get_redis_connection(node).connection_pool

    def holder_of(self, key: str) -> tuple[str, Any]:
        if self._pool is not None:
            return "", self._pool
        return self._cluster_node(self._client.get_node_from_key(key))

    def node_at(self, host: str, port: int) -> tuple[str, Any]:
        """It may be a new one, which has no slot yet."""
        return self._cluster_node(ClusterNode(host, port))  # type: ignore[no-untyped-call]

    def primaries(self) -> list[tuple[str, Any]]:
        if self._pool is not None:
            return [("", self._pool)]
        return list(map(self._cluster_node, self._client.get_primaries()))

    def close(self) -> None:
        if self._client is not None:
            with suppress(*ERRORS):
                self._client.close()
