"""A whole process: its threads, its signals and its shutdown."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from streams_app.broker import Broker, server
from streams_app.consuming.activity import Activity
from streams_app.consuming.consumer import Consumer
from streams_app.declarations import Group
from streams_app.errors import BrokerLoginFailed, BrokerUnavailable, Refused
from streams_app.outages import Outage, describe
from streams_app.processes import naming, preflight, watchdog
from streams_app.processes.heartbeat import DatabaseHeartbeat, RedisHeartbeat
from streams_app.processes.loop import Loop
from streams_app.processes.relaying import Relaying
from streams_app.storage import directory
from streams_app.storage.databases import DATABASE_ERRORS, close_connections, is_lock_error
from streams_app.storage.leases import HeldLease

logger = logging.getLogger("streams_app")

TIMEOUT_EXIT_CODE = 70
GRACE_AFTER_TIMEOUT = 3.0
STUCK_AFTER = 120.0


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    groups: Sequence[Group] = field(default_factory=tuple)
    name: str | None = None
    threads: int = 1
    relay: bool = True
    burst: bool = False


class Worker:
    def __init__(self, options: WorkerOptions) -> None:
        self.options = options
        self.activity = Activity()
        self.stop = self.activity.stopping
        # Heartbeats go on until the last handler has finished.
        self._stop_beating = threading.Event()
        self._signalled = False
        self._relaying: Relaying | None = None
        self._loops: list[Loop] = []
        self._heartbeats: list[Loop] = []
        self._lease: HeldLease | None = None

    @contextmanager
    def stopped_by_signals(self) -> Iterator[None]:
        def on_signal(number: int, frame: object) -> None:
            if self._signalled:
                os._exit(128 + number)
            # Only a flag: setting an Event here could wait for a lock that this thread holds.
            self._signalled = True

        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if in_main_thread else ()
        before = {number: signal.signal(number, on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def stop_and_wait(self) -> None:
        """For a thread other than the one in `run`."""
        self.stop.set()
        for loop in [*self._loops, *self._heartbeats]:
            if loop.ident:
                loop.join()

    def _stopped_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._signalled and not self.stop.is_set():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            self.stop.wait(min(left, 0.25))
        return True

    def is_healthy(self) -> bool:
        """Whether every thread turns. An outage elsewhere is no reason to restart a worker."""
        now, busy = time.monotonic(), bool(self.activity.running)
        return all(
            loop.is_alive()
            and (now - loop.stepped_at < STUCK_AFTER or (busy and loop in self._loops))
            for loop in [*self._loops, *self._heartbeats]
            if not self.stop.is_set() and loop.ident
        )

    def run(self) -> None:
        """Raises `Refused` if the process should exit with an error."""
        if not self._prepare():
            return
        close_connections()
        for loop in [*self._heartbeats, *self._loops]:
            loop.start()
        try:
            self._supervise()
        finally:
            self._shut_down()

    def _prepare(self) -> bool:
        outage = Outage("Start-up")
        while True:
            try:
                preflight.require_migrated(self.options.groups)
                self._check_redis()
                self._build_threads()
                return True
            except DATABASE_ERRORS as error:
                close_connections()
                if self.options.burst and not is_lock_error(error):
                    raise Refused(f"The database is unreachable: {describe(error)}") from error
                if self._stopped_within(outage.failed(error)):
                    return False

    def _check_redis(self) -> None:
        try:
            with Broker() as broker:
                server.ping(broker)
        except BrokerUnavailable as error:
            if isinstance(error, BrokerLoginFailed):
                raise Refused(str(error)) from error
            if self.options.burst:
                raise Refused(f"{error} Start it, or correct STREAMS['REDIS_URL'].") from error

    def _build_threads(self) -> None:
        options = self.options
        directory.record_declarations(options.groups)
        if options.groups and self._lease is None:
            self._lease = naming.lease_name(options.name, options.groups, self._stopped_within)
        beat = self._database_heartbeat = DatabaseHeartbeat(
            self._lease, self.activity, self._stop_beating
        )
        beat.refresh()
        self._heartbeats = [
            Loop("The database heartbeat", beat.step, self._stop_beating, finish=beat.finish)
        ]
        self._loops = []
        if lease := self._lease:
            consumers = [
                Consumer(
                    group,
                    naming.consumer_name(lease, thread),
                    self.activity,
                    beat.instructions,
                    burst=options.burst,
                )
                for group in options.groups
                for thread in range(1, options.threads + 1)
            ]
            self._loops += [
                Loop(
                    f"Group {c.group} on {c.name}",
                    c.step,
                    self.stop,
                    interrupted=c.interrupted,
                    finish=c.finish,
                )
                for c in consumers
            ]
            redis_beat = RedisHeartbeat(consumers, self._stop_beating)
            self._heartbeats.append(
                Loop("The Redis heartbeat", redis_beat.step, self._stop_beating)
            )
            served = ", ".join(map(str, options.groups))
            logger.info("Worker %s serves %s", naming.consumer_name(lease, 1), served)
        if options.relay:
            self._relaying = Relaying(self.stop, burst=options.burst)
            self._loops += self._relaying.loops
            logger.info("Relay and housekeeping started")

    def _supervise(self) -> None:
        while not self._stopped_within(0.02 if self.options.burst else 0.25):
            self._enforce_timeouts()
            for loop in [*self._loops, *self._heartbeats]:
                if loop.crash is not None:
                    raise Refused(f"{loop.name} crashed: {describe(loop.crash)}")
            if self._database_heartbeat.name_lost:
                raise self._database_heartbeat.name_lost
            if self.options.burst and self._burst_is_over():
                return

    def _burst_is_over(self) -> bool:
        """True once every thread has looked for work, in vain, since any last did some."""
        for loop in self._loops:
            error = loop.outage.error
            if error is not None and not is_lock_error(error):
                raise Refused(f"{loop.name} cannot go on: {describe(error)}")
        if min(loop.idle_at for loop in self._loops) <= max(loop.worked_at for loop in self._loops):
            return False
        if self._relaying is not None:
            for error in self._relaying.failures():
                raise Refused(f"Some events stay in the outbox. {describe(error)}")
            if self._relaying.leading and self._relaying.housekeeper.run_round():
                return False
        return True

    def _enforce_timeouts(self) -> None:
        thread = watchdog.abandon_overdue(self.activity)
        if thread is not None:
            self._exit_without(thread)

    def _exit_without(self, hung_thread: int) -> NoReturn:
        deadline = time.monotonic() + GRACE_AFTER_TIMEOUT
        for loop in self._loops:
            if loop.ident != hung_thread:
                loop.join(max(deadline - time.monotonic(), 0))
        watchdog.try_briefly(logging.shutdown)
        os._exit(TIMEOUT_EXIT_CODE)

    def _shut_down(self) -> None:
        if self._signalled:
            logger.info("Stopping once running handlers finish. Signal again to stop now.")
        self.stop.set()
        for loop in self._loops:
            while loop.is_alive():
                loop.join(0.1)
                self._enforce_timeouts()
        self._stop_beating.set()
        for loop in self._heartbeats:
            loop.join()
