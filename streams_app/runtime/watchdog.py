"""Take its events away from a handler that has run past its timeout.

An async handler with no thread is cancelled. A thread cannot always be stopped, so its process has
to end. The other handlers go on until it has been replaced.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType

from streams_app.consumer import event_loop
from streams_app.consumer.call import Call
from streams_app.consumer.consumer import Consumer
from streams_app.consumer.failure import Failure
from streams_app.consumer.outcome import Outcome, retrying
from streams_app.core.deadline import interrupt
from streams_app.core.threads import stacks
from streams_app.runtime import debuggers, descendants

logger = logging.getLogger("streams_app")

LONGEST_TRY = 3.0
TIME_TO_CANCEL = 1.0
BLOCKED_AFTER = 1.0
_PUNCTUAL_WITHIN, _TIME_TO_UNWIND = 0.3, 0.2


def in_background(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def try_briefly(function: Callable[..., object], *arguments: object) -> None:
    """The handler may hang while it holds a lock, even the log's, and the process must end."""
    in_background(function, *arguments).join(LONGEST_TRY)


class LoopWatch:
    """Tells a blocked event loop from a busy one, and from a process that gets no CPU."""

    def __init__(self) -> None:
        self.task: object = None
        self.stuck_for = 0.0
        self.busy_for = 0.0
        """The time since the last look that went to other tasks in turn, or to other processes."""
        self._seen_at = 0.0
        self._has_turned = True

    def look(self) -> None:
        if (loop := event_loop.shared.loop) is None:
            return
        now, task = time.monotonic(), asyncio.current_task(loop)
        stuck_before = self.stuck_for
        if self._has_turned or task is not self.task:
            self.stuck_for = 0.0
        elif now - self._seen_at < _PUNCTUAL_WITHIN:  # Or this thread was not let run either.
            self.stuck_for += now - self._seen_at
        is_busy = not self._has_turned and self.stuck_for <= stuck_before
        self.busy_for = max(now - self._seen_at - (0 if is_busy else _PUNCTUAL_WITHIN), 0)
        self.task, self._seen_at = task, now
        if self._has_turned:
            self._has_turned = False
            loop.call_soon_threadsafe(setattr, self, "_has_turned", True)


class Watchdog:
    def __init__(
        self, consumers: Sequence[Consumer], spend: Callable[[], object], *, is_replaceable: bool
    ) -> None:
        """`spend` is called when the process has to end."""
        self.consumers = consumers
        self.spend = spend
        self.is_replaceable = is_replaceable
        self.timed_out = self.has_abandoned = self.is_paused = False
        self.abandoned: set[threading.Thread | None] = set()
        self._checked_at = time.monotonic()
        self._loop = LoopWatch()
        self._helpers: list[threading.Thread] = []

    def calls(self) -> list[tuple[Consumer, Call]]:
        busy = (consumer for consumer in self.consumers if consumer.runners.scheduler.running)
        return [(consumer, call) for consumer in busy for call in consumer.calls.running()]

    def is_at_work(self) -> bool:
        return any(helper.is_alive() for helper in self._helpers)

    def check(self) -> None:
        calls = self.calls()
        if self._pause_for_debugger([call for _, call in calls]):
            return
        if on_loop := [pair for pair in calls if pair[1].submitted_at < time.monotonic()]:
            self._loop.look()
        holders = [call for _, call in on_loop if call.task and call.task is self._loop.task]
        blocker = holders[0] if holders and self._loop.stuck_for else None
        for consumer, call in calls:
            if call.is_cancelled:  # Thousands may be unwinding before it.
                call.deadline += self._loop.busy_for
            is_held_up = blocker not in (None, call) and call.submitted_at < call.deadline
            if time.monotonic() > call.deadline and not (call.is_kept_waiting or is_held_up):
                self._time_out(consumer, call, holds_loop=call is blocker)
        is_blocked = on_loop and self._loop.stuck_for >= BLOCKED_AFTER
        if is_blocked and (self.is_replaceable or self.has_abandoned):
            self._free_calls_behind_the_loop(on_loop)

    def _pause_for_debugger(self, calls: list[Call]) -> bool:
        now, before = time.monotonic(), self._checked_at
        self.is_paused, self._checked_at = debuggers.is_waiting(), now
        for call in calls if self.is_paused else ():
            call.deadline += now - before
            if call.loan and not call.was_debugged and not debuggers.may_suspend_all():
                call.was_debugged = True
                in_background(call.loan.lift_limits)
        return self.is_paused

    def _free_calls_behind_the_loop(self, calls: list[tuple[Consumer, Call]]) -> None:
        """An async handler that blocks holds the event loop. Another process can run the rest."""
        unstarted = [pair for pair in calls if not pair[1].has_reached_loop]
        is_news = not self.has_abandoned
        if any([self._abandon(*pair, None, started=False) for pair in unstarted]) and is_news:  # noqa: C419
            text = "An async handler is blocking the event loop, so this worker is replaced."
            in_background(logger.warning, text)

    def _time_out(self, consumer: Consumer, call: Call, *, holds_loop: bool) -> None:
        if call.is_threadless and not call.has_reached_loop:
            return
        if call.is_threadless and not call.is_cancelled:
            call.is_cancelled, call.deadline = True, time.monotonic() + TIME_TO_CANCEL
            frames = _frames(call)
            _cancel(call)
            descendants.end_those_held_by(frame for frame, _ in frames)
            return
        failure = Failure.of(call.timeout_error(), *call.run, frames=_frames(call))
        if not self._abandon(consumer, call, _outcome(call, failure), started=True):
            return
        self.timed_out = True
        text = "%s Its process ends once other handlers finish. It was here:\n%s"
        in_background(logger.critical, text, failure.error, failure.traceback)
        if holds_loop and (thread := event_loop.shared.thread):
            for neighbour, other in self.calls():
                if other.submitted_at < time.monotonic():
                    self._abandon(neighbour, other, None, started=other.has_reached_loop)
            interrupt(thread)

    def _abandon(
        self, consumer: Consumer, call: Call, outcome: Outcome | None, *, started: bool
    ) -> bool:
        if not consumer.calls.abandon(call):
            return False
        self.has_abandoned = True
        self.abandoned.add(call.thread)
        self.spend()
        frames = [frame for frame, _ in _frames(call)]
        _cancel(call)
        if call.thread or call.loan or frames:
            clear_up = partial(_clear_up, consumer, call, frames, outcome, started=started)
            self._helpers.append(in_background(clear_up))
        else:
            consumer.runners.abandon(call, outcome, started=started)
        return True


def _cancel(call: Call) -> None:
    if call.task:
        call.task.get_loop().call_soon_threadsafe(call.task.cancel)


def _clear_up(
    consumer: Consumer,
    call: Call,
    frames: list[FrameType],
    outcome: Outcome | None,
    *,
    started: bool,
) -> None:
    """Its event will run again elsewhere, so it must neither go on nor keep its locks."""
    if thread := call.thread:
        interrupt(thread)
    descendants.end_those_held_by(frames)
    if thread:
        thread.join(_TIME_TO_UNWIND)
    if call.loan:
        try_briefly(call.loan.cut_off)
    consumer.runners.abandon(call, outcome, started=started)


def _outcome(call: Call, failure: Failure) -> Outcome | None:
    """Never a dead letter: `on_dead` is user code, and this process is no place for more."""
    if len(call.run) > 1 or call.is_on_dead:  # The culprit is unclear. Running alone will show it.
        return None
    attempt, handler = call.run[0].attempt, call.handler
    wait = handler.wait_after(attempt) if attempt < handler.max_attempts else 0
    return retrying(call.run, failure, wait, crashes=1)


def _frames(call: Call) -> list[tuple[FrameType, int]]:
    found = stacks([thread] if (thread := call.thread) else [])
    frames = [(frame, frame.f_lineno) for stack in found.values() for frame in reversed(stack)]
    coroutine = call.awaitable
    while awaiting := getattr(coroutine, "cr_frame", None):
        frames.append((awaiting, awaiting.f_lineno))
        coroutine = coroutine.cr_await
    return frames
