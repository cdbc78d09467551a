"""Redis alone, behind Sentinel, or as a Cluster. Each has `settings` to put in `STREAMS`."""

import os
from collections.abc import Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from tools.processes import HOST, Server, Service, free_port, program, wait_for


class RedisServer(Server):
    def __init__(self, *options: object) -> None:
        super().__init__()
        self.options = options

    @property
    def url(self) -> str:
        return f"redis://{HOST}:{self.port}/0"

    @property
    def settings(self) -> dict[str, Any]:
        return {"REDIS_URL": self.url}

    def command(self) -> Sequence[object]:
        return [
            _binary(),
            "--bind",
            HOST,
            "--port",
            self.port,
            "--save",
            "",
            "--repl-diskless-sync-delay",
            0,
            *self.options,
        ]

    def client(self) -> Any:
        return redis.Redis(
            HOST, self.port, protocol=2, socket_timeout=10, retry=Retry(NoBackoff(), 0)
        )

    def call(self, *command: object) -> Any:
        with self.client() as client:
            return client.execute_command(*command)

    def answers(self) -> bool:
        try:
            return bool(self.call("PING"))
        except redis.AuthenticationError:
            return True
        except redis.RedisError:
            return False

    def _replication(self) -> dict[str, Any]:
        try:
            return self.call("INFO", "replication")
        except redis.ConnectionError:  # Sentinel drops a server's clients as it changes its role.
            return self.call("INFO", "replication")

    def is_primary(self) -> bool:
        return bool(self._replication()["role"] == "master")

    def is_in_sync(self) -> bool:
        return bool(self._replication().get("master_link_status") == "up")

    def primaries(self) -> list["RedisServer"]:
        return [self]

    def holder_of(self, key: str) -> "RedisServer":
        return self


def _binary() -> str:
    return program(os.environ.get("REDIS_SERVER", "redis-server"))


class _Sentinel(RedisServer):
    def __init__(self, primary_port: int) -> None:
        super().__init__()
        (self.folder / "sentinel.conf").write_text(
            f"sentinel monitor main {HOST} {primary_port} 1\n"
            "sentinel down-after-milliseconds main 2000\n"
            "sentinel failover-timeout main 3000\n"
        )

    def command(self) -> Sequence[object]:
        return [
            _binary(),
            self.folder / "sentinel.conf",
            "--sentinel",
            "--bind",
            HOST,
            "--port",
            self.port,
        ]


class RedisSentinel(Service):
    """A primary, a replica and one Sentinel."""

    def __init__(self) -> None:
        primary = RedisServer()
        self.nodes = [primary, RedisServer("--replicaof", HOST, primary.port)]
        self.sentinel = _Sentinel(primary.port)
        self.settings = {"SENTINELS": [f"{HOST}:{self.sentinel.port}"], "SENTINEL_SERVICE": "main"}

    def start(self) -> None:
        for node in self.nodes:
            node.start()
        wait_for(self.nodes[1].is_in_sync, "the replica")
        self.sentinel.start()

    def close(self) -> None:
        for node in [self.sentinel, *self.nodes]:
            node.close()

    def primaries(self) -> list[RedisServer]:
        port = int(self.sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")[1])
        return [node for node in self.nodes if node.port == port]

    def holder_of(self, key: str) -> RedisServer:
        return self.primaries()[0]

    def fail_over(self) -> None:
        before = self.primaries()

        def begun() -> bool:
            try:
                return bool(self.sentinel.call("SENTINEL", "FAILOVER", "main"))
            except redis.ResponseError:  # No replica is ready yet.
                return False

        wait_for(begun, "a failover to begin", 60)
        wait_for(lambda: self.primaries() != before, "a new primary")


class RedisCluster(Service):
    """Three primaries, each with a replica if asked."""

    def __init__(self, *, replicas: bool = False) -> None:
        self._buses = [free_port() for _ in range(6 if replicas else 3)]
        self.nodes = [
            RedisServer(
                "--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-node-timeout", 3000
            )
            for bus in self._buses
        ]
        self.settings = {"REDIS_URL": self.nodes[0].url, "CLUSTER": True}

    def start(self) -> None:
        for node in self.nodes:
            node.start()
        for index, node in enumerate(self.nodes[:3]):
            node.call("CLUSTER", "ADDSLOTSRANGE", index * 16384 // 3, (index + 1) * 16384 // 3 - 1)
            node.call("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for node in self.nodes[1:]:
            node.call("CLUSTER", "MEET", HOST, self.nodes[0].port, self._buses[0])
        wait_for(self.is_up, "the cluster to form")
        for primary, replica in zip(self.nodes, self.nodes[3:], strict=False):
            replica.call("CLUSTER", "REPLICATE", primary.call("CLUSTER", "MYID"))
            wait_for(replica.is_in_sync, "a replica")

    def is_up(self) -> bool:
        return all(b"cluster_state:ok" in node.call("CLUSTER", "INFO") for node in self.nodes)

    def close(self) -> None:
        for node in self.nodes:
            node.close()

    def primaries(self) -> list[RedisServer]:
        return [node for node in self.nodes if node.is_primary()]

    def holder_of(self, key: str) -> RedisServer:
        slot = key_slot(key.encode())
        ranges = self.nodes[0].call("CLUSTER", "SLOTS")
        port = next(owner[1] for first, last, owner, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)


TOPOLOGIES = {"single": RedisServer, "sentinel": RedisSentinel, "cluster": RedisCluster}
