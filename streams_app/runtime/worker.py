"""The threads of one process: start them, watch them, and let them finish."""

import logging
import threading
import time
from collections.abc import Callable, MutableSequence
from itertools import product

from streams_app.consumer import event_loop
from streams_app.consumer.consumer import Consumer, Host
from streams_app.core.declarations import registry
from streams_app.core.outages import Outage, describe
from streams_app.db import registration
from streams_app.db.aliases import home_alias
from streams_app.db.errors import DATABASE_ERRORS, is_lock_error, refuse_if_setup_error
from streams_app.db.leases import HeldLease
from streams_app.errors import GroupRefused, Refused
from streams_app.runtime import naming, orphans, preflight
from streams_app.runtime.connections import ConnectionPool
from streams_app.runtime.heartbeats import DatabaseHeartbeat, RedisHeartbeat
from streams_app.runtime.instructions import Instructions
from streams_app.runtime.leader.relaying import Relaying
from streams_app.runtime.options import WorkerOptions
from streams_app.runtime.task import Task
from streams_app.runtime.watchdog import LONGEST_TRY, Watchdog

logger = logging.getLogger("streams_app")

TIMEOUT_EXIT_CODE = 70
STUCK_AFTER = 120.0
TICK, BURST_TICK = 0.25, 0.02


def _raise_outage(tasks: list[Task]) -> None:
    for task in tasks:
        if (error := task.outage.error) is not None and not is_lock_error(error):
            raise Refused(f"{task.name} cannot go on: {describe(error)}")


class Worker:
    def __init__(
        self,
        options: WorkerOptions,
        tick: Callable[[float], object],
        deadlines: MutableSequence[float] | None = None,
    ) -> None:
        """`tick` lets up to that many seconds pass, and may set `stopping`.

        `deadlines` is memory shared with a supervisor, if there is one to replace this worker.
        """
        self.options = options
        self.tick = tick
        self.replaceable = deadlines is not None
        self._deadlines = [0.0] * options.consumers if deadlines is None else deadlines
        self.stopping, self.suspects_due = threading.Event(), threading.Event()
        self.started = False
        self.consumers: list[Consumer] = []
        self._handler_pool = ConnectionPool(options.handler_connections, for_handlers=True)
        self._heartbeat_pool = ConnectionPool()
        self.watchdog = Watchdog(self.consumers, self._handler_pool)
        # Heartbeats go on until the last handler has finished.
        self._stop_beating = threading.Event()
        self._tasks: list[Task] = []
        self._heartbeats: list[Task] = []
        self._relaying: Relaying | None = None
        self._lease: HeldLease | None = None
        self._kept_house_at = 0.0

    def run(self) -> None:
        """Raises `Refused` if the command should exit with an error."""
        try:
            if self._prepare():
                for task in [*self._heartbeats, *self._tasks]:
                    task.start()
                self.started = True
                self._watch()
                self._raise_refusal()
        finally:
            self._shut_down()

    def stop_on_request(self) -> None:
        if not self.stopping.is_set():
            self.stopping.set()
            logger.info("Stopping once running handlers finish. Signal again to stop now.")

    def is_healthy(self) -> bool:
        """Whether every thread turns. An outage elsewhere is no reason to restart a worker."""
        now, busy = time.monotonic(), any(self.watchdog.calls())
        return (not self.started or self.stopping.is_set()) or all(
            task.is_alive() and (now - task.stepped_at < STUCK_AFTER or (busy and excused))
            for tasks, excused in ((self._tasks, True), (self._heartbeats, False))
            for task in tasks
        )

    def _stopped_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.stopping.is_set() and (left := deadline - time.monotonic()) > 0:
            self.tick(min(left, TICK))
        return self.stopping.is_set()

    # Starting

    def _prepare(self) -> bool:
        outage = Outage("Start-up")
        while True:
            try:
                with self._heartbeat_pool.borrow(home_alias()):
                    self._build()
                return True
            except DATABASE_ERRORS as error:
                refuse_if_setup_error(error)
                if self.options.burst and not is_lock_error(error):
                    raise Refused(f"The database is unreachable: {describe(error)}") from error
                if self._stopped_within(outage.failed(error)):
                    return False

    def _build(self) -> None:
        options, instructions = self.options, Instructions()
        if options.first:
            self._check_set_up()
        registration.recall()
        instructions.refresh()
        if options.groups:
            self._lease = self._lease or self._take_name()
            self._add_consumers(naming.worker_name(self._lease), instructions)
        stop = self._stop_beating
        beat = self._beat = DatabaseHeartbeat(
            self.consumers, self._lease, instructions, self._heartbeat_pool, stop
        )
        name = "The database heartbeat"
        self._heartbeats = [
            Task(name, beat.step, stop, interrupted=beat.interrupted, finish=beat.finish)
        ]
        if options.groups:
            redis_beat = RedisHeartbeat(self.consumers, beat.answered, stop)
            self._heartbeats.append(Task("The Redis heartbeat", redis_beat.step, stop))
        if options.relay and not options.isolated:
            pools = (self._handler_pool, self._heartbeat_pool)
            self._relaying = Relaying(self.stopping, *pools, burst=options.burst)
            self._tasks += self._relaying.tasks
            logger.info("Relay and housekeeping started")

    def _check_set_up(self) -> None:
        groups = self.options.groups
        preflight.require_migrated(groups)
        preflight.require_redis(now=self.options.burst)
        registration.recall()
        at_home = [group for group in registry.groups() if group.options.using == home_alias()]
        preflight.require_ownership(groups or at_home, self._stopped_within)
        refusals = registration.record_declarations(groups)
        if groups and len(refusals) == len(groups):  # Otherwise only their own threads wait.
            raise Refused(" ".join(refusals))

    def _take_name(self) -> HeldLease:
        options = self.options
        serves = () if options.isolated else options.groups
        if options.name and options.first:
            return naming.take_exactly(options.name, serves, self._stopped_within)
        return naming.take_lowest_free(options.name, serves)

    def _add_consumers(self, name: str, instructions: Instructions) -> None:
        options = self.options
        orphans.release(name, options.groups, instructions)
        host = Host(
            stopping=self.stopping,
            suspects_due=self.suspects_due,
            instructions=instructions,
            borrow_connections=self._handler_pool.borrow,
            deadlines=self._deadlines,
            burst=options.burst,
            isolated=options.isolated,
        )
        threads = range(1, 2 if options.isolated else options.threads + 1)
        names = [naming.consumer_name(name, thread) for thread in threads]
        pairs = enumerate(product(options.groups, names))
        self.consumers[:] = [Consumer(group, own, host, number) for number, (group, own) in pairs]
        within = event_loop.shared.used_by_this_thread
        if options.isolated:
            self._tasks = [Task(f"Worker {name}", self._run_suspects, self.stopping, within=within)]
            return
        self._tasks = [
            Task(
                f"Group {consumer.group} on {consumer.name}",
                consumer.step,
                self.stopping,
                interrupted=consumer.interrupted,
                finish=consumer.finish,
                within=within,
            )
            for consumer in self.consumers
        ]
        logger.info("Worker %s serves %s", name, ", ".join(map(str, options.groups)))

    def _run_suspects(self) -> bool:
        busy = self.consumers
        while busy and not self.stopping.is_set():
            busy = [consumer for consumer in busy if consumer.run_suspect()]
        self.stopping.set()
        return False

    # Running

    def _watch(self) -> None:
        while not self._stopped_within(BURST_TICK if self.options.burst else TICK):
            self._check_handlers()
            self._handler_pool.close_idle()
            self._raise_refusal()
            if self._beat.name_lost:
                self._give_up_name()
            if self.options.burst and self._burst_is_over():
                return

    def _check_handlers(self) -> None:
        self.watchdog.enforce_timeouts()
        if self.replaceable:
            self.watchdog.free_calls_behind_the_loop()

    def _raise_refusal(self) -> None:
        for task in [*self._tasks, *self._heartbeats]:
            if task.refusal is not None:
                raise task.refusal

    def _give_up_name(self) -> None:
        text = "Another worker took this one's name while it was away."
        if not self.replaceable:
            raise Refused(text)
        self.stopping.set()
        logger.warning("%s It is replaced.", text)

    def _burst_is_over(self) -> bool:
        """True once every thread has looked for work, in vain, since any last did some."""
        refused = [task for task in self._tasks if isinstance(task.outage.error, GroupRefused)]
        tasks = [task for task in self._tasks if task not in refused]
        _raise_outage(tasks)
        worked_at = max([self._kept_house_at, *(task.worked_at for task in tasks)])
        if any(task.idle_at <= worked_at for task in tasks):
            return False
        if self._relaying and self._relaying.keep_house():
            self._kept_house_at = time.monotonic()
            return False
        _raise_outage(refused)
        for error in self._relaying.failures() if self._relaying else ():
            raise Refused(f"Some events stay in the outbox. {describe(error)}")
        return True

    # Ending

    def _shut_down(self) -> None:
        self.stopping.set()
        self._wait_for(self._tasks)
        self._stop_beating.set()
        self._wait_for(self._heartbeats)
        for pool in (self._handler_pool, self._heartbeat_pool):
            pool.close()

    def _wait_for(self, tasks: list[Task]) -> None:
        """A hung handler may hold a lock that others need, so only handlers are then waited for."""
        watchdog, busy_at = self.watchdog, time.monotonic()
        while True:
            alive = [task for task in tasks if task.is_alive() and task not in watchdog.abandoned]
            if any(watchdog.calls()) or watchdog.is_at_work():
                busy_at = time.monotonic()
            elif not alive or (watchdog.abandoned and time.monotonic() - busy_at > LONGEST_TRY):
                return
            self.tick(0 if alive else BURST_TICK)
            for task in alive[:1]:
                task.join(0.1)
            self._check_handlers()
            self._handler_pool.close()
