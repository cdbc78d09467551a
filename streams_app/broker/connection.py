"""One thread's connections to Redis.

Commands go straight to a connection, in RESP2, and are never repeated. The clients of redis-py
would resend after a lost reply, and reshape replies differently from one version to the next.
"""

import hashlib
import math
import re
import selectors
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from redis import exceptions

from streams_app.broker.topology import ERRORS, Topology
from streams_app.conf import get_settings
from streams_app.core.outages import describe
from streams_app.errors import (
    BrokerError,
    BrokerFull,
    BrokerMisconfigured,
    BrokerUnavailable,
    GroupMissing,
    KeysApart,
)

LONGEST_BLOCK = 1.0
_CHECK_IF_IDLE_FOR = 0.5
RENEW_LOGIN_EVERY = 60.0
"""A `credential_provider` is asked only on connecting, and its tokens expire."""
PER_PEEK, _PEEK_FOR = 2, 4.0
MOST_ARGUMENTS = 100
"""Some services refuse a command with thousands, so a script gets any more as a single one."""
_NO_ROOM = re.compile("OOM command|capacity quota exceeded|max request size exceeded")
"""As managed services say it. A smaller command may still fit."""
_NOT_RUN = (exceptions.MovedError, exceptions.AuthenticationError)


@cache
def _script(name: str) -> tuple[str, str]:
    folder = files(__package__) / "lua"
    source = (folder / "common.lua").read_text("utf-8") + (folder / f"{name}.lua").read_text(
        "utf-8"
    )
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


def _packed(arguments: Sequence[Any]) -> Sequence[Any]:
    """`common.lua` undoes this. No ID or name holds a NUL."""
    if len(arguments) <= MOST_ARGUMENTS:
        return arguments
    return ["\0", "\0".join(map(str, arguments))]


def _translate(error: Exception) -> BrokerError:
    text = describe(error)
    if isinstance(error, exceptions.AuthenticationError) or isinstance(
        error.__cause__, exceptions.AuthenticationError
    ):
        return BrokerMisconfigured(
            f"Redis refused the login. Check the user and password in STREAMS['REDIS_URL']. {text}"
        )
    if isinstance(error, exceptions.AskError) and not get_settings().cluster:  # Or MOVED.
        return BrokerMisconfigured("This Redis is a Cluster. Set STREAMS['CLUSTER'] to True.")
    if "CROSSSLOT" in text or isinstance(error, exceptions.ClusterCrossSlotError):
        return KeysApart(f"Redis refused a command: {text}")
    if isinstance(error, exceptions.ResponseError) and not isinstance(
        error, exceptions.ClusterError | exceptions.ReadOnlyError | exceptions.AskError
    ):
        if "NOGROUP" in text or "UNBLOCKED" in text:
            return GroupMissing(text)
        is_full = isinstance(error, exceptions.OutOfMemoryError) or _NO_ROOM.search(text)
        return (BrokerFull if is_full else BrokerError)(f"Redis refused a command: {text}")
    return BrokerUnavailable(f"Redis is unreachable: {text}")


def _was_closed(connection: Any) -> bool:
    """As a server with a `timeout` does to an idle client."""
    try:
        return bool(connection.can_read())
    except ERRORS:
        return True


class Broker:
    """One thread's way to Redis. It connects on first use, and afresh after any failure."""

    def __init__(self, timeout: float | None = None) -> None:
        self.settings = get_settings()
        self.timeout = timeout or self.settings.redis_timeout + LONGEST_BLOCK
        self.keys_are_apart = self.settings.cluster
        """One command cannot span several keys. A sharded proxy shows this only by refusing."""
        self._topology: Topology | None = None
        self._connections: dict[str, Any] = {}
        self._used_at: dict[str, float] = {}
        self._renew_at = math.inf
        self._peeks: dict[str, Any] = {}
        self._peeks_end_at: dict[str, float] = {}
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
        if self._topology is not None:
            self._topology.close()
        self._topology, self._renew_at = None, math.inf
        self._reply_is_unread = False
        self._connections, self._peeks, self._peeks_end_at = {}, {}, {}

    @property
    def _nodes(self) -> Topology:
        if self._topology is None:
            self._topology = Topology(self.settings, self.timeout)
            if self.settings.redis_options.get("credential_provider"):
                self._renew_at = time.monotonic() + RENEW_LOGIN_EVERY
        return self._topology

    def _connection_to(self, node: str, pool: Any) -> Any:
        connection, now = self._connections.get(node), time.monotonic()
        if connection is None:
            connection = self._connections[node] = pool.get_connection()
        elif now - self._used_at[node] > _CHECK_IF_IDLE_FOR and _was_closed(connection):
            connection.disconnect()
            connection.connect()
        connection.re_auth()  # If a streaming credential provider has pushed a new token.
        self._used_at[node] = now
        return connection

    def _write(self, key: str, command: Sequence[Any]) -> Any:
        # An unread reply would be taken for this command's.
        if self._reply_is_unread or time.monotonic() > self._renew_at:
            self.close()
        connection = self._connection_to(*self._nodes.holder_of(key))
        connection.send_command(*command)
        return connection

    def _send(self, key: str, command: Sequence[Any]) -> Any:
        try:
            return self._write(key, command).read_response()
        except exceptions.MovedError:
            raise
        except exceptions.AskError as ask:  # The key's slot is migrating.
            if not self.settings.cluster:
                raise
            connection = self._connection_to(*self._nodes.node_at(ask.host, ask.port))
        connection.send_command("ASKING")
        connection.read_response()
        connection.send_command(*command)
        return connection.read_response()

    def _failed(self, error: Exception) -> BrokerError:
        translated = _translate(error)
        # Inside a script, a demoted primary's refusal is an ordinary error.
        if isinstance(translated, BrokerUnavailable) or "READONLY" in str(error):
            self.close()
        self.keys_are_apart |= isinstance(translated, KeysApart)
        return translated

    def call(self, key: str, *command: Any) -> Any:
        """Run a command on the server that holds `key`."""
        try:
            try:
                return self._send(key, command)
            except _NOT_RUN:  # It is safe to send again, to the new owner or with a new token.
                self.close()
                return self._send(key, command)
        except ERRORS as error:
            raise self._failed(error) from error

    def run(self, script: str, keys: Sequence[str], *arguments: Any) -> Any:
        (source, digest), given = _script(script), _packed(arguments)
        try:
            return self.call(keys[0], "EVALSHA", digest, len(keys), *keys, *given)
        except BrokerError as error:
            if not isinstance(error.__cause__, exceptions.NoScriptError):
                raise
        return self.call(keys[0], "EVAL", source, len(keys), *keys, *given)

    def start(self, script: str, keys: Sequence[str], *arguments: Any) -> Callable[[], Any]:
        """As `run`, but return at once. Call the result for the reply, before any other command."""

        def reply() -> Any:
            self._reply_is_unread = False
            try:
                return connection.read_response()
            except (exceptions.NoScriptError, exceptions.AskError, *_NOT_RUN):
                return self.run(script, keys, *arguments)
            except ERRORS as error:
                raise self._failed(error) from error

        command = ("EVALSHA", _script(script)[1], len(keys), *keys, *_packed(arguments))
        try:
            connection = self._write(keys[0], command)
        except ERRORS as error:
            raise self._failed(error) from error
        self._reply_is_unread = True
        return reply

    def is_direct(self) -> bool:
        """Whether the server sees our own socket, and not a tunnel's or a container's port."""
        seen = re.search(rb"\baddr=(\S+):(\d+)", self.call("", "CLIENT", "INFO"))
        own = next(iter(self._connections.values()))._sock.getsockname()
        return seen is not None and int(seen[2]) == (own[1] if isinstance(own, tuple) else 0)

    def reaches_cluster(self) -> bool:
        try:
            self._nodes.holder_of("")
        except ERRORS:
            return False
        return True

    def call_each_primary(self, *command: Any) -> list[Any]:
        try:
            connections = [self._connection_to(*node) for node in self._nodes.primaries()]
            for connection in connections:
                connection.send_command(*command)
            return [connection.read_response() for connection in connections]
        except ERRORS as error:
            self.close()
            raise _translate(error) from error

    def peek(self, after: Mapping[str, str], seconds: float) -> dict[str, list[str]]:
        """Wait that long for entries beyond these IDs. Return a few IDs for each key that has any.

        The reads go on between calls, each on a connection of its own, so keep the keys the same.
        One read cannot span Cluster slots.
        """
        parts = [[key] for key in after] if self.keys_are_apart else [list(after)]
        try:
            with selectors.DefaultSelector() as selector:
                for keys in parts:
                    self._keep_peeking(keys, [after[key] for key in keys])
                    selector.register(self._peeks[keys[0]]._sock, selectors.EVENT_READ, keys[0])
                replies = [self._end_peek(ready.data) for ready, _ in selector.select(seconds)]
        except ERRORS as error:
            self.close()
            raise self._failed(error) from error
        # An entry that is added and deleted in one step ends a read with its key and no entries.
        found = ((key, entries) for reply in replies for key, entries in reply or () if entries)
        return {key.decode(): [entry[0].decode() for entry in entries] for key, entries in found}

    def _keep_peeking(self, keys: Sequence[str], ids: Sequence[str]) -> None:
        if (name := keys[0]) not in self._peeks:
            self._peeks[name] = self._nodes.holder_of(name)[1].get_connection()
        if name not in self._peeks_end_at:
            block = ("BLOCK", round(_PEEK_FOR * 1000))
            self._peeks[name].send_command(
                "XREAD", "COUNT", PER_PEEK, *block, "STREAMS", *keys, *ids
            )
            self._peeks_end_at[name] = time.monotonic() + _PEEK_FOR + self.timeout
        elif time.monotonic() > self._peeks_end_at[name]:
            raise exceptions.TimeoutError("A blocking read was never answered.")

    def _end_peek(self, name: str) -> Any:
        del self._peeks_end_at[name]
        return self._peeks[name].read_response()
