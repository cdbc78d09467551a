"""Wake the relay after a commit. This only saves time: the relay also polls."""

import logging
import os
import time
from collections import deque
from typing import Any

from django.core import mail
from django.db.backends.base.base import BaseDatabaseWrapper

from streams_app.broker import Broker
from streams_app.broker.doorbell import Doorbell
from streams_app.conf import get_settings
from streams_app.errors import BrokerError
from streams_app.outages import describe

logger = logging.getLogger("streams_app")

PAUSE_AFTER_FAILURE = 10.0


class _Ringer:
    """The state that this process's threads share."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.idle_brokers: deque[Broker] = deque()
        self.paused_until = 0.0
        self.failing = False
        self.warned_of_no_relay = False

    def _borrow(self) -> Broker:
        settings = get_settings()
        try:
            broker = self.idle_brokers.pop()
        except IndexError:
            return Broker(settings.wake_timeout)
        return broker if broker.settings is settings else Broker(settings.wake_timeout)

    def ring(self, doorbell: Doorbell, streams: set[str]) -> None:
        started = time.monotonic()
        if started < self.paused_until:
            return
        if self.failing:
            # One thread finds out whether Redis is back; the others do not wait with it.
            self.paused_until = started + PAUSE_AFTER_FAILURE
        broker = self._borrow()
        try:
            heard = self._ring(broker, doorbell, streams, started)
        except Exception as error:  # The transaction has committed; nothing may raise now.
            self.paused_until = time.monotonic() + PAUSE_AFTER_FAILURE
            if not self.failing:
                logger.warning("Events are safe in the outbox, but %s", describe(error))
            self.failing = True
            return
        self.idle_brokers.append(broker)
        if self.failing:
            self.failing, self.paused_until = False, 0.0
        if not heard and not self.warned_of_no_relay:
            self.warned_of_no_relay = True
            logger.warning(
                "No relay is listening, so events wait in the outbox. "
                "Run `manage.py stream_consume` (or `stream_relay`)."
            )

    def _ring(self, broker: Broker, doorbell: Doorbell, streams: set[str], started: float) -> bool:
        reused = broker.connected
        try:
            return doorbell.ring(broker, streams)
        except BrokerError:
            # A connection that was closed while idle fails at once, and says nothing of Redis.
            if not reused or time.monotonic() - started > broker.timeout / 2:
                raise
        return doorbell.ring(broker, streams)


ringer = _Ringer()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ringer.reset)


class _CommitHook:
    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.doorbell = Doorbell(connection.settings_dict["NAME"])
        self.streams: set[str] = set()

    def __call__(self) -> None:
        ringer.ring(self.doorbell, self.streams)


def wake_relay_on_commit(connection: Any, stream: str) -> None:
    # Django's test runner and pytest-django both create `mail.outbox`.
    if hasattr(mail, "outbox") and not get_settings().wake_in_tests:
        return
    for _, hook, _ in connection.run_on_commit:
        if type(hook) is _CommitHook:
            hook.streams.add(stream)
            return
    hook = _CommitHook(connection)
    hook.streams.add(stream)
    # Under manual transaction management Django cannot tell us of the commit.
    if connection.in_atomic_block or connection.get_autocommit():
        connection.on_commit(hook)
