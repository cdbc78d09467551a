"""A handler that does what each event's data tells it to, so that any process can run a test."""

import logging
import os
import signal
from functools import partial
from pathlib import Path

from django.db import transaction

from streams_app import Reject, Stream
from tests.probe import handlers
from tests.probe.models import Effect
from tools.processes import wait_for


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _count_call(path):
    with open(path, "a") as calls:
        calls.write(".")
    return len(Path(path).read_text())


def act(event, group, using):
    data = event.data if isinstance(event.data, dict) else {}
    if data.get("only", group) != group:
        data = {"n": data.get("n")}
    Effect.objects.using(using).create(
        group=group,
        type=event.type,
        key=event.key,
        n=data.get("n"),
        attempt=event.attempt,
        pid=os.getpid(),
    )
    calls = _count_call(data["calls"]) if "calls" in data else 0
    if data.get("holds_the_log"):
        logging.getLogger("streams_app").handlers[0].acquire()
    if "until" in data:
        wait_for(Path(data["until"]).exists, "the test to let the handler go", 120)
    if "broken_until" in data and not Path(data["broken_until"]).exists():
        raise Reject("Still broken.")
    if 0 < calls <= data.get("crashes", 0):
        _die()
    if calls == 1 and data.get("crash_after_commit"):
        transaction.on_commit(_die, using=using)
    if event.attempt <= int(data.get("fails", 0)):
        raise ValueError(f"failure {event.attempt}")


def _act_on_all(events, group, using):
    for event in events:
        act(event, group, using)


def _on_dead(event, error):
    if event.data.get("on_dead_crashes"):
        _die()
    Effect.objects.create(group="on_dead", type=type(error).__name__, key=event.key)


def declare(name="s", group="g", types=("*",), stream=None, options=None, on_dead=False, **handler):
    declared = Stream(name, **(stream or {}))
    if group is None:
        return declared
    declared.group(group, **(options or {}))
    using = (options or {}).get("using", "default")
    function = _act_on_all if handler.get("batch") else act
    if "function" in handler:
        function = getattr(handlers, handler.pop("function"))
    handler = {"backoff": [0], "on_dead": _on_dead if on_dead else None, **handler}
    declared.handler(*types, group=group, **handler)(partial(function, group=group, using=using))
    return declared
