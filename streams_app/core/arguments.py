"""Check the arguments of a declaration, so that a mistake shows at start-up."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields as dataclass_fields
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from streams_app.core import clock
from streams_app.core.event_types import Selector
from streams_app.core.text import suggest
from streams_app.errors import InvalidEvent

MAX_NAME = 100
_NAME = re.compile(r"[\w.:{}@-]+")


def require(condition: object, message: str) -> None:
    if not condition:
        raise ImproperlyConfigured(message)


def require_name(name: object, what: str) -> None:
    require(
        isinstance(name, str) and len(name) <= MAX_NAME and _NAME.fullmatch(name),
        f"A {what} name must be 1 to {MAX_NAME} letters, digits or _ . : - @ {{ }}, not {name!r}.",
    )


def require_count(value: object, what: str, most: int) -> None:
    require(
        type(value) is int and 1 <= value <= most,
        f"{what} must be a whole number from 1 to {most:,}, not {value!r}.",
    )


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def require_seconds(duration: object, name: str) -> float:
    try:
        return clock.to_seconds(duration, name)
    except (TypeError, ValueError) as error:
        raise ImproperlyConfigured(str(error)) from None


def is_names(names: object) -> bool:
    return (
        isinstance(names, list | tuple)
        and bool(names)
        and all(isinstance(name, str) and name for name in names)
    )


@contextmanager
def declaring() -> Iterator[None]:
    try:
        yield
    except InvalidEvent as error:
        raise ImproperlyConfigured(str(error)) from None


def require_selector(selector: Selector, what: str, cls: Any) -> None:
    own = getattr(cls, "model_fields", None)
    names = [field.name for field in dataclass_fields(cls)] if own is None else list(own)
    if selector is not None and not callable(selector):
        require(
            selector in names or (isinstance(selector, str) and hasattr(cls, selector)),
            f"{what} must be a function, or a field of {cls.__qualname__}, not {selector!r}."
            + suggest(str(selector), names),
        )


def require_field_or_function(given: Any, what: str) -> None:
    require(
        given is None or is_names([given]) or (callable(given) and not is_async(given)),
        f"{what} must be the name of a data field, or a function that is not async, not {given!r}.",
    )
    if inspect.isfunction(given):
        try:
            inspect.signature(given).bind(None)
        except TypeError:
            raise ImproperlyConfigured(f"{what} must take one argument, the event.") from None
