"""Where tracing plugs in, so that publishing and consuming need not import it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from streams_app.event import Event


class HandlerRun(NamedTuple):
    """What a handler is about to be given."""

    group: str
    events: Sequence[Event]
    traceparents: Sequence[str]


Middleware = Callable[[HandlerRun, Callable[[], None]], None]
"""Gets a run, and the function that goes on with it."""

around_handlers: list[Middleware] = []
"""Outermost first."""
current_traceparent: Callable[[], str] = str


def compose(run: HandlerRun, handler: Callable[[], None]) -> Callable[[], None]:
    for middleware in reversed(around_handlers):
        handler = partial(middleware, run, handler)
    return handler
