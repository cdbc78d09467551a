"""The threads of one process: start them, watch them, and let them finish."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, MutableSequence
from itertools import count

from streams_app.consumer import event_loop
from streams_app.consumer.consumer import Consumer, Host
from streams_app.consumer.sync_code import Helpers
from streams_app.core.declarations import Handler, registry
from streams_app.core.outages import Outage, describe
from streams_app.core.threads import Threads
from streams_app.db import counters, registration
from streams_app.db.aliases import home_alias
from streams_app.db.errors import (
    DATABASE_ERRORS,
    is_lock_error,
    must_run_again,
    refuse_if_setup_error,
)
from streams_app.db.leases import HeldLease
from streams_app.db.loans import borrow
from streams_app.db.pool import ConnectionPool
from streams_app.errors import GroupRefused, Refused
from streams_app.runtime import capacity, naming, predecessors, preflight
from streams_app.runtime.heartbeats import DatabaseHeartbeat, RedisHeartbeat
from streams_app.runtime.instructions import Instructions
from streams_app.runtime.isolation import InTurn
from streams_app.runtime.leader.relaying import Relaying
from streams_app.runtime.lookout import Lookout
from streams_app.runtime.options import WorkerOptions
from streams_app.runtime.stalls import Stalls, reconnecting_if_silent
from streams_app.runtime.task import Task
from streams_app.runtime.watchdog import LONGEST_TRY, Watchdog, in_background

logger = logging.getLogger("streams_app")

TIMEOUT_EXIT_CODE = 70
TICK, BURST_TICK = 0.25, 0.02
WATCH_EVERY, WATCHES_PER_SECOND, LONGEST_UNWATCHED = 5.0, 4, 60.0
"""An idle group looks for a restore that often, or less if a worker has very many."""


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
        self._deadlines = defaultdict[int, float]() if deadlines is None else deadlines
        self.stopping, self.suspects_due = threading.Event(), threading.Event()
        self.started = self.is_spent = self.holds_events = False
        self.consumers: list[Consumer] = []
        self._pool = ConnectionPool()
        self._threads: list[Threads] = []
        self.watchdog = Watchdog(self.consumers, self._spend, is_replaceable=self.replaceable)
        self._stalls = Stalls()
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
        is_news = not self.stopping.is_set() and not self.is_spent
        self.stopping.set()
        if is_news:
            logger.info("Stopping once running handlers finish. Signal again to stop now.")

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
                with reconnecting_if_silent(), borrow(self._pool, home_alias()):
                    self._build()
                return True
            except DATABASE_ERRORS as error:
                refuse_if_setup_error(error)
                if self.options.burst and not is_lock_error(error):
                    raise Refused(f"The database is unreachable: {describe(error)}") from error
                if self._stopped_within(outage.failed(error, may_pass=must_run_again(error))):
                    return False

    def _build(self) -> None:
        options, instructions = self.options, Instructions()
        if options.first:
            self._check_set_up()
        elif self.replaceable:  # It may have loaded newer code than the first did.
            preflight.require_migrated(options.groups)
            registration.recall()
            registration.record_declarations(options.groups)
        registration.recall()
        instructions.refresh()
        aliases = sorted({home_alias(), *(group.options.using for group in options.groups)})
        self._pool.grow_to(capacity.handler_connections(options, aliases))
        if options.groups:
            self._lease = self._lease or self._take_name()
            self._add_consumers(naming.worker_name(self._lease), instructions)
        stop = self._stop_beating
        beat = self._beat = DatabaseHeartbeat(
            self.consumers, self._lease, instructions, self._pool, stop
        )
        name = "The database heartbeat"
        self._heartbeats = [
            Task(name, beat.step, stop, interrupted=beat.interrupted, finish=beat.finish)
        ]
        if options.groups:
            redis_beat = RedisHeartbeat(self.consumers, beat.answered, stop)
            self._heartbeats.append(Task("The Redis heartbeat", redis_beat.step, stop))
        if options.relay and not options.isolated:
            self._relaying = Relaying(self.stopping, self._pool, burst=options.burst)
            self._tasks += self._relaying.tasks
            logger.info("Relay and housekeeping started")

    def _check_set_up(self) -> None:
        groups = self.options.groups
        preflight.require_migrated(groups)
        preflight.require_redis(self._stopped_within, now=self.options.burst)
        registration.recall()
        at_home = [group for group in registry.groups() if group.options.using == home_alias()]
        preflight.require_ownership(groups or at_home, self._stopped_within)
        refusals = registration.record_declarations(groups)
        if groups and len(refusals) == len(groups):  # Otherwise only their own threads wait.
            raise Refused(" ".join(refusals))
        for group in groups if self.replaceable else ():
            counters.add(*group.stored_as, counters.DEPLOYED)

    def _take_name(self) -> HeldLease:
        options = self.options
        serves = () if options.isolated else options.groups
        if options.name and options.first:
            return naming.take_exactly(options.name, serves, self._stopped_within)
        return naming.take_lowest_free(options.name, serves)

    def _add_consumers(self, name: str, instructions: Instructions) -> None:
        options = self.options
        predecessors.release(name, options.groups, instructions)
        places = defaultdict[Handler, int](count().__next__)
        host = Host(
            stopping=self.stopping,
            suspects_due=self.suspects_due,
            orders_for=instructions.orders_for,
            helpers=Helpers(self._pool),
            show_deadline=lambda handler, at: self._deadlines.__setitem__(places[handler], at),
            burst=options.burst,
            isolated=options.isolated,
            watch_every=min(
                max(WATCH_EVERY, len(options.groups) / WATCHES_PER_SECOND), LONGEST_UNWATCHED
            ),
        )
        within = event_loop.shared.used_by_this_thread
        self._threads, self.consumers[:] = [host.helpers.threads], []
        for group in options.groups:
            concurrency = capacity.concurrency(options, group, self._pool.size)
            self._threads.append(threads := Threads(f"A runner of {group}", concurrency, within))
            self.consumers.append(Consumer(group, name, host, concurrency, threads))
        if options.isolated:
            self._tasks = [self._task_of(f"Worker {name}", InTurn(self.consumers, self.stopping))]
            return
        self._tasks = [self._task_of(f"Group {c.group} on {name}", c) for c in self.consumers]
        if not options.burst:
            lookout = Lookout(self.consumers, self.stopping)
            self._tasks.append(
                Task("The lookout", lookout.step, self.stopping, finish=lookout.broker.close)
            )
        logger.info("Worker %s serves %s", name, ", ".join(map(str, options.groups)))

    def _task_of(self, name: str, consumer: Consumer | InTurn) -> Task:
        return Task(
            name,
            consumer.step,
            self.stopping,
            interrupted=consumer.interrupted,
            finish=consumer.finish,
            within=event_loop.shared.used_by_this_thread,
        )

    # Running

    def _watch(self) -> None:
        while not self._stopped_within(BURST_TICK if self.options.burst else TICK):
            self._check_threads()
            self._pool.close_idle()
            self._raise_refusal()
            if self._beat.name_lost:
                self._give_up_name()
            if self.options.burst and self._burst_is_over():
                return

    def _check_threads(self) -> None:
        self.watchdog.check()
        if not self._stalls.is_due() or self.watchdog.is_paused:
            return
        # Not the helpers of async handlers, which work only for calls.
        runners = [thread for threads in self._threads[1:] for thread in list(threads.working)]
        in_calls = {call.thread for _, call in self.watchdog.calls()} | self.watchdog.abandoned
        own = {*self._tasks, *self._heartbeats, *runners}
        for stall, is_new in self._stalls.look(own.difference(in_calls)):
            if is_new and stall.is_in_database:
                stall.reconnect()
            elif is_new != stall.is_in_database:
                self._give_up_on(str(stall))

    def _give_up_on(self, stall: str) -> None:
        self.watchdog.has_abandoned = True
        if not self.replaceable and not self.stopping.is_set():
            raise Refused(stall)
        in_background(logger.critical, "%sThis worker is replaced.", stall)
        self._spend()

    def _spend(self) -> None:
        """A thread is beyond recall. The rest go on until another worker has started."""
        self.is_spent = True
        if not self.replaceable or self.options.isolated:
            self.stopping.set()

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
        for consumer in self.consumers:
            consumer.wake()
        self._wait_for(self._tasks)
        if any(task.is_alive() for task in self._tasks):
            # With its lease left behind, the next process to start frees what those hold.
            self.holds_events, self._beat.lease = True, None
        self._stop_beating.set()
        self._wait_for(self._heartbeats)
        for threads in self._threads:
            threads.close()
        self._pool.close()

    def _wait_for(self, tasks: list[Task]) -> None:
        """A hung handler may hold a lock that others need, so only handlers are then waited for."""
        watchdog, busy_at = self.watchdog, time.monotonic()
        while True:
            alive = [task for task in tasks if task.is_alive()]
            if watchdog.calls() or watchdog.is_at_work():
                busy_at = time.monotonic()
            elif not alive or (watchdog.has_abandoned and time.monotonic() - busy_at > LONGEST_TRY):
                return
            self.tick(0 if alive else BURST_TICK)
            for task in alive[:1]:
                task.join(0.1)
            self._check_threads()
            self._pool.close_idle(after=1)
