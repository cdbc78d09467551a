"""Deal with a handler that has run past its timeout. A thread cannot be stopped, so the process
has to end."""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from streams_app.consuming.activity import Activity, Running
from streams_app.consuming.applier import Applier
from streams_app.consuming.failure import Failure
from streams_app.consuming.lines import Superseded
from streams_app.errors import HandlerTimeout
from streams_app.storage.databases import DATABASE_ERRORS, close_connections

logger = logging.getLogger("streams_app")

LONGEST_TRY = 3.0


def try_briefly(function: Callable[..., object], *arguments: object) -> None:
    """The handler may hang while it holds a lock, even the log's, and the process must end."""
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    thread.join(LONGEST_TRY)


def _frames(thread: int, running: Running) -> list[tuple[FrameType, int]]:
    frame = sys._current_frames().get(thread)
    frames = list(traceback.walk_stack(frame))[::-1] if frame else []
    coroutine = running.coroutine
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return frames


def abandon_overdue(activity: Activity) -> int | None:
    """Log and record the first handler to pass its timeout, and return its thread."""
    running_now = list(activity.running.items())
    if not running_now:
        return None
    thread, running = min(running_now, key=lambda item: item[1].deadline)
    if time.monotonic() < running.deadline:
        return None
    running.abandoned = True
    activity.stopping.set()
    handler = running.handler
    error = HandlerTimeout(f"{handler.name} ran past its timeout of {handler.timeout:g} s.")
    failure = Failure.of(error, running.deliveries[0], _frames(thread, running))
    text = "%s The worker exits. It was here:\n%s"
    try_briefly(logger.critical, text, error, failure.traceback)
    # In a batch or in on_dead the culprit is unclear, and crash isolation will find it.
    if len(running.deliveries) == 1 and running.worker:
        try_briefly(_record, activity, running, failure)
    return thread


def _record(activity: Activity, running: Running, failure: Failure) -> None:
    """Never as a dead letter: `on_dead` could wait on the locks of the handler that hangs."""
    delivery, handler = running.deliveries[0], running.handler
    wait = handler.wait_after(delivery.attempt) if delivery.attempt < handler.max_attempts else 0
    with suppress(Superseded, *DATABASE_ERRORS):
        Applier(delivery.group, activity, running.worker).retry_later(delivery, failure, wait)
    close_connections()
