"""Take its events away from a handler that has run past its timeout.

A thread cannot always be stopped, so its process has to end. The other handlers finish first.
"""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from types import FrameType

from streams_app.broker import Broker, GroupReader
from streams_app.consumer import event_loop
from streams_app.consumer.completer import Completer
from streams_app.consumer.consumer import Consumer
from streams_app.consumer.failure import Failure
from streams_app.consumer.outcome import retrying
from streams_app.consumer.user_code import Call, Caller
from streams_app.core.deadline import interrupt
from streams_app.db.errors import DATABASE_ERRORS
from streams_app.errors import BrokerError, GroupChanged, HandlerTimeout
from streams_app.runtime.connections import ConnectionPool

logger = logging.getLogger("streams_app")

LONGEST_TRY = 3.0
LONGEST_WAIT_FOR_LOOP = 1.0
_TIME_TO_UNWIND = 0.2


def _in_background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def try_briefly(function: Callable[..., object], *arguments: object) -> None:
    """The handler may hang while it holds a lock, even the log's, and the process must end."""
    _in_background(function, *arguments).join(LONGEST_TRY)


class Watchdog:
    def __init__(self, consumers: Sequence[Consumer], pool: ConnectionPool) -> None:
        self.consumers = consumers
        self.pool = pool
        self.timed_out = False
        self.abandoned: set[threading.Thread] = set()
        self._helpers: list[threading.Thread] = []

    def calls(self) -> Iterator[tuple[Consumer, Call]]:
        return ((c, call) for c in self.consumers if (call := c.caller.current))

    def is_at_work(self) -> bool:
        return any(helper.is_alive() for helper in self._helpers)

    def enforce_timeouts(self) -> None:
        for consumer, call in self.calls():
            if time.monotonic() > call.deadline:
                self._time_out(consumer, call)

    def free_calls_behind_the_loop(self) -> None:
        """An async handler that blocks holds the event loop. Another process can run the rest."""
        for consumer, call in self.calls():
            waited = time.monotonic() - call.submitted_at
            stuck = call.task is None and waited > LONGEST_WAIT_FOR_LOOP
            if stuck and self._abandon(consumer, call, None, started=False):
                text = "An async handler is blocking the event loop, so this worker is replaced."
                _in_background(logger.warning, text)

    def _time_out(self, consumer: Consumer, call: Call) -> None:
        handler, loop = call.handler, event_loop.shared
        error = HandlerTimeout(f"{handler.name} ran past its timeout of {handler.timeout:g} s.")
        failure = Failure.of(error, *call.run, frames=_frames(call))
        if not self._abandon(consumer, call, failure, started=True):
            return
        self.timed_out = True
        text = "%s Its process ends once other handlers finish. It was here:\n%s"
        _in_background(logger.critical, text, error, failure.traceback)
        if call.task and loop.thread and asyncio.current_task(loop.loop) is call.task:
            interrupt(loop.thread)
            for neighbour, other in self.calls():
                if other.awaitable is not None:
                    self._abandon(neighbour, other, None, started=other.task is not None)
        elif call.task:
            call.task.get_loop().call_soon_threadsafe(call.task.cancel)

    def _abandon(
        self, consumer: Consumer, call: Call, failure: Failure | None, *, started: bool
    ) -> bool:
        if taken := consumer.caller.abandon(call):
            consumer.host.stopping.set()
            self.abandoned.add(call.thread)
            self._helpers.append(_in_background(self._clear_up, consumer, call, failure, started))
        return taken

    def _clear_up(
        self, consumer: Consumer, call: Call, failure: Failure | None, started: bool
    ) -> None:
        # Its event will run again elsewhere, so it must neither go on nor keep its locks.
        interrupt(call.thread)
        call.thread.join(_TIME_TO_UNWIND)
        try_briefly(self.pool.cut_off, call.thread.ident)
        # In a batch or in `on_dead` the culprit is unclear. Running alone will show it.
        if failure and len(call.run) == 1 and not call.is_on_dead:
            try_briefly(_record, consumer, call, failure)
        try_briefly(_release_claims, consumer, call, started)
        try_briefly(_release_entries, consumer, call, started)


def _frames(call: Call) -> list[tuple[FrameType, int]]:
    frame = sys._current_frames().get(call.thread.ident or 0)
    frames = list(traceback.walk_stack(frame))[::-1] if frame else []
    coroutine = call.awaitable
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return frames


def _record(consumer: Consumer, call: Call, failure: Failure) -> None:
    """Never as a dead letter: `on_dead` is user code, and this process is no place for more."""
    (delivery,), handler = call.run, call.handler
    wait = handler.wait_after(delivery.attempt) if delivery.attempt < handler.max_attempts else 0
    outcome = retrying(call.run, failure, wait, crashes=1)
    source = consumer.claims if delivery.row else consumer.intake
    with (
        closing(ConnectionPool()) as pool,
        suppress(GroupChanged, *DATABASE_ERRORS),
        pool.borrow(consumer.alias),
    ):
        Completer(Caller(consumer.alias), consumer.name).complete(
            consumer.gate.review(outcome), source
        )


def _release_claims(consumer: Consumer, call: Call, started: bool) -> None:
    with (
        closing(ConnectionPool()) as pool,
        suppress(GroupChanged, *DATABASE_ERRORS),
        pool.borrow(consumer.alias),
    ):
        consumer.claims.expire(call.run if started else [])
        consumer.claims.release_all()
        consumer.intake.in_flight.commit()


def _release_entries(consumer: Consumer, call: Call, started: bool) -> None:
    group, in_flight = consumer.group, consumer.intake.in_flight
    with Broker() as broker, suppress(BrokerError):
        reader = GroupReader(broker, group.stream, group.stored_name, consumer.name)
        in_flight.release(reader, in_flight.drop(call.run), started=started)
        in_flight.release(reader, [*in_flight.take_finished(), *in_flight.deliveries()])
        in_flight.acknowledge(reader)
