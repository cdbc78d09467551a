"""Where tracing plugs in, so that publishing and consuming need not import it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from streams_app.event import Event

_NO_SPAN = nullcontext()


def no_span(
    group: str, events: Sequence[Event], traceparents: Sequence[str]
) -> AbstractContextManager[object]:
    return _NO_SPAN


current_traceparent: Callable[[], str] = str
handler_span: Callable[[str, Sequence[Event], Sequence[str]], AbstractContextManager[object]]
handler_span = no_span
