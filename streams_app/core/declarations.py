"""What `streams.py` modules declare. Nothing here touches a database or Redis."""

import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured

from streams_app.core.arguments import is_async, require, require_name
from streams_app.core.event_types import EventType
from streams_app.core.hashing import hash64
from streams_app.core.schedules import Schedule
from streams_app.event import Event

MAX_PARTITIONS = 256
MAX_BATCH = 1000
MAX_CONCURRENCY = 10_000
_RATE = re.compile(r"(\d{1,9}) ?(?:/|per) ?(s|sec|second|m|min|minute|h|hr|hour|d|day)s?")
_PERIODS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


def matches(event_type: str, patterns: Sequence[str]) -> bool:
    """Only `*` and `?` are special in a pattern."""
    return any(fnmatchcase(event_type, pattern.replace("[", "[[]")) for pattern in patterns)


def patterns_overlap(first: str, second: str) -> bool:
    """Whether some event type matches both globs."""

    @cache
    def meet(i: int, j: int) -> bool:
        a, b = first[i : i + 1], second[j : j + 1]
        if "*" in (a, b):
            return (bool(a) and meet(i + 1, j)) or (bool(b) and meet(i, j + 1))
        if not a or not b:
            return a == b
        return (a == b or "?" in (a, b)) and meet(i + 1, j + 1)

    return meet(0, 0)


class RateLimit(NamedTuple):
    starts: int
    period: int

    @classmethod
    def parse(cls, text: object) -> "RateLimit":
        typed = text.strip().lower() if isinstance(text, str) else ""
        found = None if typed.endswith("ms") else _RATE.fullmatch(typed)
        if found is None or not int(found[1]):
            raise ImproperlyConfigured(
                "rate must be a whole number of starts for each second, minute, hour or day, such "
                f'as "5/s", "100/m", "1000/h" or "10/d", not {text!r}.'
            )
        return cls(int(found[1]), _PERIODS[found[2][0]])


@dataclass(frozen=True, kw_only=True)
class StreamOptions:
    name: str
    partitions: int = 1
    keep: int = 100_000
    type_field: str | None = None
    business_id_field: str | None = None
    key_field: str | None = None
    max_age: float | None = None
    decoder: Callable[[dict[bytes, bytes]], Mapping[str, Any]] | None = None
    keys_per_tenant: bool = False
    event_types: dict[str, EventType] = field(default_factory=dict, compare=False)
    schedules: list[Schedule] = field(default_factory=list, compare=False)

    @property
    def key_fields(self) -> list[str]:
        """Of a flat entry. The first that it has is its key."""
        return [name for name in (self.key_field, self.business_id_field) if name]

    def key_scope(self, tenant: str) -> str:
        """What events must share, besides their key, to keep their order."""
        return tenant if self.keys_per_tenant else ""

    @property
    def is_read_by_user_code(self) -> bool:
        return bool(self.decoder) or any(t.runs_user_code for t in self.event_types.values())

    def event_type_of(self, cls: type) -> EventType | None:
        return next((known for known in self.event_types.values() if known.cls is cls), None)

    @cached_property
    def reads_flat_entries(self) -> bool:
        return bool(self.type_field or self.business_id_field or self.key_field)


@dataclass(frozen=True, kw_only=True, eq=False)
class Handler:
    function: Callable[..., Any]
    types: tuple[str, ...]
    once_per: str | Callable[[Event], Any] | None
    max_attempts: int
    backoff: tuple[float, ...]
    timeout: float
    atomic: bool
    batch: int | None
    on_dead: Callable[[Event, Exception], Any] | None
    rate: RateLimit | None = None
    debounce: float | None = None
    destination: str | Callable[[Event], Any] | None = None
    on_start: Callable[[Event], Any] | None = None
    is_fallback: bool = False
    idempotent: bool = False
    typed: frozenset[str] = frozenset()
    """The types that it names by their classes, and so gets instances of."""

    @property
    def name(self) -> str:
        function = self.function.func if isinstance(self.function, partial) else self.function
        return f"{function.__module__}.{getattr(function, '__qualname__', 'handler')}"

    @cached_property
    def is_async(self) -> bool:
        return is_async(self.function)

    @property
    def once_per_name(self) -> str:
        if callable(self.once_per):
            return getattr(self.once_per, "__qualname__", "function") + "()"
        return self.once_per or ""

    def wait_after(self, attempt: int) -> float:
        return self.backoff[min(attempt, len(self.backoff)) - 1] * random.uniform(0.8, 1.2)


@dataclass(frozen=True, kw_only=True)
class GroupOptions:
    start: str = "oldest"
    ordered: bool = True
    strict: bool | None = None
    using: str = "default"
    breaker: bool = True
    renamed_from: str | None = None
    concurrency: int | None = None


@dataclass(kw_only=True, eq=False)
class Group:
    stream: StreamOptions
    name: str
    options: GroupOptions = field(default_factory=GroupOptions)
    configured: bool = False
    handlers: list[Handler] = field(default_factory=list)
    stored_name: str = ""
    """Its first name, which Redis and the tables keep through any rename. From the catalog."""
    once_per_scopes: dict[Handler, str] = field(default_factory=dict)
    """The names that those handlers' values are filed under. From the catalog."""

    def __post_init__(self) -> None:
        self.stored_name = self.stored_name or self.name
        # How many handlers it covers, those by the types that they name, and those with patterns.
        self._index: tuple[int, dict[str, Handler], list[Handler]] = (0, {}, [])

    def __str__(self) -> str:
        return f"{self.stream.name}/{self.name}"

    @property
    def subscriptions(self) -> list[str]:
        return sorted({pattern for handler in self.handlers for pattern in handler.types})

    @property
    def stored_as(self) -> tuple[str, str]:
        return self.stream.name, self.stored_name

    @property
    def queued_by(self) -> str:
        """What the events of one key queue share."""
        if not self.options.ordered:
            return "event"
        return "tenant" if self.stream.keys_per_tenant else "key"

    def once_per_scope(self, handler: Handler) -> str:
        return self.once_per_scopes.get(handler, handler.types[0])

    def handler_identity(self, handler: Handler) -> int:
        """Its first type names a handler, so that renaming the function changes nothing."""
        return hash64(f"{self.stream.name}\0{self.stored_name}\0{handler.types[0]}")

    def handler_for(self, event_type: str) -> Handler | None:
        if self._index[0] != len(self.handlers):
            handlers = self.handlers[:]
            in_order = sorted(handlers, key=lambda handler: handler.is_fallback)
            by_name = {
                name: h for h in reversed(in_order) for name in h.types if not is_pattern(name)
            }
            with_patterns = [h for h in in_order if any(map(is_pattern, h.types))]
            self._index = (len(handlers), by_name, with_patterns)
        _, by_name, with_patterns = self._index
        return by_name.get(event_type) or next(
            (handler for handler in with_patterns if matches(event_type, handler.types)), None
        )


class Registry:
    def __init__(self) -> None:
        self.streams: dict[str, StreamOptions] = {}
        self._groups: dict[tuple[str, str], Group] = {}

    def add_stream(self, options: StreamOptions) -> StreamOptions:
        earlier = self.streams.setdefault(options.name, options)
        require(
            earlier == options,
            f"Stream {options.name!r} is declared twice with different options. "
            "Declare it once and import it.",
        )
        return earlier

    def forget(self, stream: str) -> None:
        self.streams.pop(stream, None)
        self._groups = {key: group for key, group in self._groups.items() if key[0] != stream}

    def schedules(self) -> list[Schedule]:
        return [schedule for stream in self.streams.values() for schedule in stream.schedules]

    def options_of(self, stream: str) -> StreamOptions:
        """Announcements of dead letters quote errors, so they age as their own stream does."""
        parent = self.streams.get(stream.removesuffix(":dlq"))
        max_age = parent.max_age if parent else None
        return self.streams.get(stream) or StreamOptions(name=stream, max_age=max_age)

    def declare_group(self, stream: StreamOptions, name: str) -> Group:
        require_name(name, "group")
        return self._groups.setdefault((stream.name, name), Group(stream=stream, name=name))

    def find_group(self, stream: str, name: str) -> Group | None:
        """By its name in the code, or by its stored name."""
        renamed = (group for group in self._groups.values() if group.stored_as == (stream, name))
        return self._groups.get((stream, name)) or next(renamed, None)

    def shown_name(self, stream: str, stored_name: str) -> str:
        group = self.find_group(stream, stored_name)
        return group.name if group else stored_name

    def label(self, stream: str, stored_name: str) -> str:
        return f"{stream}/{self.shown_name(stream, stored_name)}"

    def all_groups(self) -> Iterator[Group]:
        return iter(list(self._groups.values()))

    def groups(self) -> list[Group]:
        """The groups that can run. One without handlers would acknowledge everything unhandled."""
        return [group for group in self._groups.values() if group.handlers]

    def groups_of(self, stream: str) -> list[Group]:
        return [group for group in self.groups() if group.stream.name == stream]


registry = Registry()
