"""The process under test: the real relay and consumers, taking turns in one thread.

Its monotonic clocks move only between turns, so a script makes the same round trips every time.
"""

import asyncio
import json
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from io import StringIO
from types import SimpleNamespace

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.management import CommandError
from django.db import connection, transaction
from django_tasks import task

from streams_app import Reject, Stream, context
from streams_app.broker import Broker, StreamKey
from streams_app.consumer import event_loop
from streams_app.consumer.consumer import Consumer, Host
from streams_app.consumer.stored.requeue import Request
from streams_app.consumer.sync_code import Helpers
from streams_app.core.callbacks import noop
from streams_app.core.declarations import registry
from streams_app.core.entries import id_order
from streams_app.db import registration
from streams_app.db.connections import close_connections
from streams_app.db.loans import borrow
from streams_app.db.pool import ConnectionPool
from streams_app.management.commands.stream_audit import Command as AuditCommand
from streams_app.models import DeadLetter, Lease, OutboxEvent, ProcessedEvent, StoredEvent
from streams_app.operations import dead_letters
from streams_app.operations.replay import Replay
from streams_app.outbox import write
from streams_app.outbox.relay import Relay
from streams_app.runtime import predecessors
from streams_app.runtime.instructions import Instructions
from streams_app.runtime.leader import compact_dedup
from streams_app.runtime.task import OUTAGES, Task
from streams_app.tasks import declared
from tests.ledger.models import Committed, Effect

MOST_TURNS = 100
HOURS = 10 * 3600 * 10**6
PASSING_TIME = f"""
    UPDATE streams_app_failedevent SET due_at = due_at - {HOURS}, created_at = created_at - {HOURS},
        updated_at = updated_at - {HOURS}, claim_expires_at = claim_expires_at - {HOURS};
    UPDATE streams_app_handlerstate SET next_probe_at = 0
"""


class Stuck(Exception):
    pass


class _NoWaiting(threading.Event):
    def wait(self, timeout=None):
        return False


class _Worker:
    """One consumer, whose runners' jobs are done in the calling thread."""

    def __init__(self, group, name, host, concurrency, calls):
        self.jobs, self.calls = deque(), calls
        self.consumer = Consumer(group, name, host, concurrency, self)
        self.consumer.runners.have_news = _NoWaiting()
        self.task = Task(name, self._step, host.stopping, interrupted=self.consumer.interrupted)

    def run(self, job):
        self.jobs.append(job)

    def _step(self):
        """Of the async calls that are in flight, the newest ends in each turn."""
        self._pass_until_idle()
        if running := sum(call.is_threadless for call in self.consumer.calls.running()):
            _spin_until(lambda: len(self.calls) == running)
            event_loop.shared.call_soon(self.calls.pop().set)
            _spin_until(self.consumer.runners.has_ended)
            self._pass_until_idle()
        return True

    def _pass_until_idle(self):
        self.consumer.step()
        while self.jobs:
            while self.jobs:
                self.jobs.popleft()()
            self.consumer.step()


def posted(context, data):
    posted.handle(SimpleNamespace(data=data, attempt=context.attempt))
    return data["token"]


def _spin_until(condition):
    while not condition():
        time.sleep(0.0002)


class Driver:
    """A script's steps are its public methods."""

    def __init__(self, scenario, round_trips, has_struck):
        self.scenario, self.trips, self.has_struck = scenario, round_trips, has_struck
        self.is_mended, self._is_finishing, self._now = False, False, 1000.0
        time.monotonic = time.perf_counter = lambda: self._now
        options = {"backoff": [3600], **scenario.handler}
        if scenario.is_task:
            self._declare_task(options)
        else:
            self.stream = Stream("s")
            handler = self._handle_async if scenario.is_async else self._handle
            self.stream.handler("posted", group="g", **options)(handler)
        self._calls, self._loop = [], event_loop.shared.used_by_this_thread()
        if scenario.is_async:
            self._loop.__enter__()
        if any(promise.label == "next" for promise in scenario.promises):
            self.stream.handler("forwarded", group="next")(partial(self._note, "next"))

    # Handlers

    def _declare_task(self, options):
        backend = {"BACKEND": "streams_app.tasks.StreamBackend", "QUEUES": ["g"]}
        settings.TASKS = {"default": {**backend, "OPTIONS": options}}
        posted.handle, self.task = self._handle, task(queue_name="g", takes_context=True)(posted)
        self.stream = declared.queues_of("default").stream_for(self.task)
        for name in registry.streams.keys() - {self.stream.name}:  # They would only idle.
            registry.forget(name)

    def _publish(self, data, key):
        if self.scenario.is_task:
            self.task.using(key=key, business_id=data["token"]).enqueue(data)
        elif self.scenario.is_foreign:
            message = write.new_message("posted", data, data["token"], key)
            with Broker() as broker:
                StreamKey(broker, "s", -1).call("XADD", "*", *message.to_fields())
        else:
            self.stream.publish("posted", data, key=key, business_id=data["token"])

    def _note(self, label, event):
        Effect.objects.create(group=label, **{n: event.data[n] for n in ("key", "seq", "token")})

    async def _handle_async(self, event):
        self._calls.append(may_end := asyncio.Event())
        await may_end.wait()
        await sync_to_async(self._handle)(event)

    def _handle(self, given):
        for event in given if isinstance(given, list) else [given]:
            does = event.data["does"]
            if does == "poison":
                raise Reject("poison")
            if (does == "fails" and event.attempt == 1) or (
                does in ("stubborn", "down") and not self.is_mended
            ):
                raise ConnectionError(does)
            if does == "rival" and threading.current_thread() is threading.main_thread():
                rival = threading.Thread(target=self._workers[-1].task._step)
                rival.start()
                rival.join()
            self._note("g", event)
            if does == "forward":
                self.stream.publish("forwarded", event.data, key=event.key)

    # The parts under test, each in the task that a worker would give it

    def start(self):
        self._until_it_works(self._build)
        if not self.scenario.counts_start_up:
            with self.trips.counting(False):
                self._turn(relay=True)

    def _build(self):
        stop, self._instructions, pool = _NoWaiting(), Instructions(), ConnectionPool()
        pool.grow_to(2)
        registration.record_declarations(registry.groups())
        self._instructions.refresh()
        self._suspects_due = threading.Event()
        parts = {"stopping": stop, "suspects_due": self._suspects_due, "show_deadline": noop}
        parts |= {"orders_for": self._instructions.orders_for, "helpers": Helpers(pool)}

        def worker(group, name, isolated=False):
            host = Host(**parts, burst=True, isolated=isolated)
            return _Worker(group, name, host, self.scenario.concurrency, self._calls)

        names = [f"w{number}" for number in range(self.scenario.workers)]
        for name in [*names, "alone"] if self.has_struck() else names[:1]:
            predecessors.release(name, registry.groups(), self._instructions)
        self._workers = [worker(group, name) for name in names for group in registry.groups()]
        self._isolated = [worker(group, "alone", True) for group in registry.groups()]
        relay, own = Relay("default", stop.wait, burst=True), ConnectionPool()

        def relay_step():
            with borrow(own, "default"):
                return relay.step()

        self._relay = Task("relay", relay_step, stop, interrupted=lambda error: relay.forget())

    def _turn(self, *, relay):
        """Suspects run only while no other call does, as they would in a process of their own."""
        self._now += 6 if self.has_struck() else 0.4
        if relay:
            self._relay._step()
        runs_suspects = self._is_busy(self._isolated) or (
            self._suspects_due.is_set() and not self._is_busy(self._workers)
        )
        if runs_suspects:
            self._suspects_due.clear()
        for worker in self._isolated if runs_suspects else self._workers:
            worker.consumer.hear_of_orders()
            worker.task._step()

    def _is_busy(self, workers):
        return any(worker.consumer.dispatcher.is_busy() for worker in workers)

    def _until_it_works(self, function):
        for _ in range(MOST_TURNS):
            try:
                return function()
            except OUTAGES:
                close_connections()
        raise Stuck(function)

    def _aside(self, function):
        """What the script itself does is no part of the test."""
        with self.trips.counting(False):
            return self._until_it_works(function)

    def _look(self):
        """Whether any event is unsent, whether any can run now, and whether any waits for time."""
        with Broker() as broker:
            state = StreamKey(broker, self.stream.name, -1).inspect()
        groups = [state.groups.get(group.name) for group in registry.groups()]
        is_read = all(
            g and not g.pending and id_order(g.last_delivered) >= id_order(state.last_id)
            for g in groups
        )
        rows = list(StoredEvent.objects.filter(state="waiting"))
        is_due = any(row.due_at and row.due_at <= datetime.now(UTC) for row in rows)
        held = set(DeadLetter.objects.values_list("active_queue", flat=True))
        waits = any(row.active_queue not in held or row.due_at or row.place for row in rows)
        return OutboxEvent.objects.filter(state__lt=4).exists(), is_due or not is_read, waits

    def _run(self, *, lets_time_pass):
        """At the end, a few idle turns give the relay and the workers time to notice a fault."""
        idle = 0
        for _ in range(MOST_TURNS):
            is_unsent, can_run, waits = self._aside(self._look)
            can_run |= self._is_busy([*self._workers, *self._isolated])
            if lets_time_pass and waits and not can_run and not is_unsent:
                self._aside(lambda: connection.cursor().execute(PASSING_TIME))
            if self.has_struck():  # As the heartbeat does; and a restored lease would take a while.
                self._aside(self._instructions.refresh)
                self._aside(lambda: Lease.objects.update(expires_at=0))
            idle = 0 if is_unsent or can_run or (waits and lets_time_pass) else idle + 1
            if idle > 2 * (self._is_finishing and self.has_struck()):
                return
            self._turn(relay=is_unsent or self.has_struck())
        raise Stuck(self._aside(self._look))

    # Steps

    def publish(self, events):
        def publish_all():
            with transaction.atomic():
                for key, _, does in (one.partition(" ") for one in events.split(", ")):
                    seq = Committed.objects.count() + 1
                    fact = {"key": ord(key), "seq": seq, "token": f"{key}{seq} {time.time_ns()}"}
                    Committed.objects.create(**fact, poison=does == "poison")
                    for _ in range(1 + (does == "twice")):
                        data = {**fact, "does": does}
                        with context(tenant="big" if key.isupper() else None):
                            self._publish(data, key)

        self._aside(publish_all)

    def work(self):
        """Do what can be done without waiting."""
        self._run(lets_time_pass=False)

    def settle(self):
        """Do all that needs no operator, and let the relay see that it is done."""
        self._run(lets_time_pass=True)
        self._relay._step()

    def prepare(self, events):
        """Publish and work, with no fault. It would only repeat what other scenarios try."""
        with self.trips.counting(False):
            self.publish(events)
            self.work()

    def repeat(self):
        """Publish each fact once more."""

        def repeat_all():
            for row in OutboxEvent.objects.order_by("id"):
                self._publish(json.loads(row.data), row.key)

        self._aside(repeat_all)

    def compact(self):
        """Sooner than housekeeping would, so that a restore brings their events back too."""
        self._until_it_works(lambda: compact_dedup.compact(ProcessedEvent.objects.all()))

    def mend(self):
        self.is_mended = True

    def replay(self):
        rows = DeadLetter.objects.filter(error__contains="ConnectionError")
        self._until_it_works(lambda: dead_letters.replay(rows, "an operator"))

    def reapply(self):
        def reapply():
            with Broker() as broker:
                since, group = datetime(2000, 1, 1, tzinfo=UTC), registry.groups()[0]
                list(Replay(broker, group, since, Request(reapply=True)).steps("an operator"))

        self._until_it_works(reapply)

    def finish(self):
        """A restore may have undone the operator's replay. Return the audit's report."""
        with self.trips.counting(False):
            self.is_mended = self._is_finishing = True
            self.settle()
            if self._aside(DeadLetter.objects.filter(error__contains="ConnectionError").exists):
                self.replay()
                self.settle()
            audit = AuditCommand(stdout=(output := StringIO()))
            with suppress(CommandError):  # `run` leaves out the slow check for migrations.
                audit.run(json=True, repair=False, models=False)
        return json.loads(output.getvalue())
