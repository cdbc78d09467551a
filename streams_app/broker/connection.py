"""Connections to a single server, a Sentinel's primary or a Cluster.

Commands go straight to a connection, in RESP2, and are never repeated. The clients of redis-py
would resend after a lost reply, and reshape replies differently from one version to the next.
"""

import hashlib
import selectors
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

from redis import ConnectionPool, RedisCluster, Sentinel, SSLConnection, exceptions
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from streams_app.conf import get_settings
from streams_app.core.outages import describe
from streams_app.errors import BrokerError, BrokerLoginFailed, BrokerUnavailable, GroupMissing

LONGEST_BLOCK = 1.0
_ERRORS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)


@cache
def _script(name: str) -> tuple[str, str]:
    folder = files(__package__) / "lua"
    source = (folder / "common.lua").read_text() + (folder / f"{name}.lua").read_text()
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


def _translate(error: Exception) -> BrokerError:
    text = describe(error)
    if isinstance(error, exceptions.AuthenticationError) or isinstance(
        error.__cause__, exceptions.AuthenticationError
    ):
        return BrokerLoginFailed(
            f"Redis refused the login. Check the user and password in STREAMS['REDIS_URL']. {text}"
        )
    if isinstance(error, exceptions.ResponseError) and not isinstance(
        error, exceptions.ClusterError | exceptions.ReadOnlyError | exceptions.AskError
    ):
        if "NOGROUP" in text or "UNBLOCKED" in text:
            return GroupMissing(text)
        return BrokerError(f"Redis refused a command: {text}")
    return BrokerUnavailable(f"Redis is unreachable: {text}")


def connection_options(timeout: float) -> dict[str, Any]:
    settings = get_settings()
    return {
        **parse_url(settings.redis_url),  # type: ignore[no-untyped-call]
        **settings.redis_options,
        "protocol": 2,
        "decode_responses": False,
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
    }


def option_problem() -> str | None:
    """What redis-py has against the configured options, found without connecting."""
    settings = get_settings()
    try:
        options = connection_options(1)
        if settings.cluster and (options.get("db") or "path" in options):
            return "A Cluster has only database 0, and no Unix socket."
        if not settings.cluster:
            ConnectionPool(**options).make_connection()
    except (TypeError, ValueError, exceptions.RedisError) as error:
        return f"redis-py does not accept the URL's options or REDIS_OPTIONS: {describe(error)}"
    return None


class Broker:
    """One thread's way to Redis. It connects on first use, and afresh after any failure."""

    def __init__(self, timeout: float | None = None) -> None:
        self.settings = get_settings()
        self.timeout = timeout or self.settings.redis_timeout + LONGEST_BLOCK
        self._client: Any = None
        self._pool: Any = None
        self._connections: dict[str, Any] = {}
        self._peeks: dict[str, Any] = {}
        self._peeking: set[str] = set()
        self._reply_is_unread = False

    def __enter__(self) -> "Broker":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def connected(self) -> bool:
        return bool(self._connections)

    def close(self) -> None:
        for connection in [*self._connections.values(), *self._peeks.values()]:
            connection.disconnect()
        if self._client is not None:
            with suppress(*_ERRORS):
                self._client.close()
        self._client = self._pool = None
        self._reply_is_unread = False
        self._connections, self._peeks, self._peeking = {}, {}, set()

    def _open(self) -> None:
        options = connection_options(self.timeout)
        if not (self.settings.cluster or self.settings.sentinels):
            self._pool = ConnectionPool(**options)
            return
        if options.pop("connection_class", None) is SSLConnection:
            options["ssl"] = True
        if self.settings.cluster:
            options.pop("db", None)
            self._client = RedisCluster(require_full_coverage=False, **options)
            return
        options.pop("host", None)
        options.pop("port", None)
        shared = {
            name: value
            for name, value in options.items()
            if name.startswith(("ssl", "socket_")) or name in ("retry", "protocol")
        }
        sentinel = Sentinel(  # type: ignore[no-untyped-call]
            self.settings.sentinels, sentinel_kwargs={**shared, **self.settings.sentinel_options}
        )
        self._client = sentinel.master_for(self.settings.sentinel_service, **options)
        self._pool = self._client.connection_pool

    def _locate(self, key: str) -> tuple[str, Any]:
        if self._client is None and self._pool is None:
            self._open()
        if not self.settings.cluster:
            return "", self._pool
        node = self._client.get_node_from_key(key)
        return node.name, self._client.get_redis_connection(node).connection_pool

    def _write(self, key: str, command: Sequence[Any]) -> Any:
        if self._reply_is_unread:  # It would be taken for this command's.
            self.close()
        node, pool = self._locate(key)
        if node not in self._connections:
            self._connections[node] = pool.get_connection()
        self._connections[node].send_command(*command)
        return self._connections[node]

    def _send(self, key: str, command: Sequence[Any]) -> Any:
        return self._write(key, command).read_response()

    def _failed(self, error: Exception) -> BrokerError:
        translated = _translate(error)
        # Inside a script, a demoted primary's refusal is an ordinary error.
        if isinstance(translated, BrokerUnavailable) or "READONLY" in str(error):
            self.close()
        return translated

    def call(self, key: str, *command: Any) -> Any:
        """Run a command on the server that holds `key`."""
        try:
            try:
                return self._send(key, command)
            except exceptions.MovedError:
                # Redis did not run the command, so it is safe to send it to the new owner.
                self.close()
                return self._send(key, command)
        except _ERRORS as error:
            raise self._failed(error) from error

    def run(self, script: str, keys: Sequence[str], *arguments: Any) -> Any:
        source, digest = _script(script)
        try:
            return self.call(keys[0], "EVALSHA", digest, len(keys), *keys, *arguments)
        except BrokerError as error:
            if not isinstance(error.__cause__, exceptions.NoScriptError):
                raise
        return self.call(keys[0], "EVAL", source, len(keys), *keys, *arguments)

    def start(self, script: str, keys: Sequence[str], *arguments: Any) -> Callable[[], Any]:
        """As `run`, but return at once. Call the result for the reply, before any other command."""

        def reply() -> Any:
            self._reply_is_unread = False
            try:
                return connection.read_response()
            except (exceptions.NoScriptError, exceptions.MovedError):  # It has not run.
                return self.run(script, keys, *arguments)
            except _ERRORS as error:
                raise self._failed(error) from error

        command = ("EVALSHA", _script(script)[1], len(keys), *keys, *arguments)
        try:
            connection = self._write(keys[0], command)
        except _ERRORS as error:
            raise self._failed(error) from error
        self._reply_is_unread = True
        return reply

    def reaches_cluster(self) -> bool:
        try:
            self._locate("")
        except _ERRORS:
            return False
        return True

    def call_each_primary(self, *command: Any) -> list[Any]:
        if not self.settings.cluster:
            return [self.call("", *command)]
        try:
            self._locate("")
            pools = [self._client.get_redis_connection(n) for n in self._client.get_primaries()]
            connections = [pool.connection_pool.get_connection() for pool in pools]
            for connection in connections:
                connection.send_command(*command)
            return [connection.read_response() for connection in connections]
        except _ERRORS as error:
            raise _translate(error) from error
        finally:
            self.close()

    def start_peeking(self, keys: Sequence[str]) -> None:
        """One read cannot span Cluster slots, so watch each key on a connection of its own."""
        try:
            for key in set(keys) - self._peeking:
                if key not in self._peeks:
                    self._peeks[key] = self._locate(key)[1].get_connection()
                command = ("XREAD", "COUNT", 1, "BLOCK", 30_000, "STREAMS", key, "$")
                self._peeks[key].send_command(*command)
                self._peeking.add(key)
        except _ERRORS as error:
            raise self._failed(error) from error

    def wait_for_peek(self, seconds: float) -> None:
        try:
            with selectors.DefaultSelector() as selector:
                for key in self._peeking:
                    selector.register(self._peeks[key]._sock, selectors.EVENT_READ, key)
                for ready, _ in selector.select(seconds):
                    self._peeking.discard(ready.data)
                    self._peeks[ready.data].read_response()
        except _ERRORS as error:
            self.close()
            raise _translate(error) from error
