"""Code that wraps each publication and each run of a handler: tracing, and the project's own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from inspect import iscoroutinefunction
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.module_loading import import_string

from streams_app.conf import get_settings
from streams_app.core.message import Message
from streams_app.errors import MiddlewareError
from streams_app.event import Event

CallNext = Callable[[], None]
Wrapper = Callable[[Any, CallNext], object]


@dataclass
class Publication:
    """Events that are about to be written to the outbox."""

    stream: str
    messages: Sequence[Message] = field(repr=False)
    trace: dict[str, str] = field(default_factory=dict)
    """The `traceparent` and `tracestate` that they will carry."""

    @cached_property
    def events(self) -> list[Event]:
        return [message.to_event(self.stream) for message in self.messages]


class HandlerRun(NamedTuple):
    """What a handler, or its `on_dead`, is about to be given."""

    group: str
    events: Sequence[Event]
    """One, or a batch. All have the same tenant."""
    messages: Sequence[Message]


class Chain(NamedTuple):
    """The methods of each name, outermost first."""

    headers: list[Callable[[], Mapping[str, object] | None]]
    publish: list[Wrapper]
    handle: list[Wrapper]


_built_in: list[object] = []


def add_built_in(middleware: object) -> None:
    _built_in.append(middleware)
    installed.cache_clear()


def _load(path: str) -> object:
    try:
        found = import_string(path)
    except ImportError as error:
        raise ImproperlyConfigured(f"STREAMS['MIDDLEWARE'] names {path!r}: {error}") from error
    if not any(hasattr(found, name) for name in Chain._fields):
        raise ImproperlyConfigured(
            f"STREAMS['MIDDLEWARE'] names {path!r}, which is not a class with a headers, publish "
            "or handle method. Middleware for requests belongs in Django's own MIDDLEWARE."
        )
    for name in Chain._fields:
        if iscoroutinefunction(getattr(found, name, None)):
            raise ImproperlyConfigured(
                f"{path}.{name} is async. Make it a plain method; it wraps async handlers too."
            )
    return found() if isinstance(found, type) else found


@cache
def installed() -> Chain:
    each = [*_built_in, *map(_load, get_settings().middleware)]
    return Chain(*([getattr(m, name) for m in each if hasattr(m, name)] for name in Chain._fields))


@receiver(setting_changed)
def _forget(setting: str, **kwargs: Any) -> None:
    if setting == "STREAMS":
        installed.cache_clear()


def _through(wrapper: Wrapper, subject: object, inner: CallNext) -> None:
    """Whatever a middleware does, no event passes for published or applied that was not."""
    results: list[BaseException | None] = []

    def call_next() -> None:
        if results:
            raise MiddlewareError(f"{wrapper.__qualname__} called call_next() twice.")
        results.append(None)
        try:
            inner()
        except BaseException as error:
            results[0] = error
            raise

    wrapper(subject, call_next)
    if not results:
        raise MiddlewareError(f"{wrapper.__qualname__} returned without calling call_next().")
    if results[0] is not None:
        raise results[0]


def call(wrappers: Sequence[Wrapper], subject: object, inner: CallNext) -> None:
    for wrapper in reversed(wrappers):
        inner = partial(_through, wrapper, subject, inner)
    inner()
