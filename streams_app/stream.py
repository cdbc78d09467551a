"""The public face of a stream: publish to it, track models on it, and handle its events."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from inspect import isasyncgenfunction, isgeneratorfunction
from typing import Any, TypeVar
from uuid import UUID

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.db.models import Model

from streams_app.core import clock
from streams_app.core.declarations import (
    MAX_BATCH,
    MAX_PARTITIONS,
    GroupOptions,
    Handler,
    RateLimit,
    StreamOptions,
    registry,
    require,
    require_count,
    require_name,
)
from streams_app.db.clock import database_now
from streams_app.errors import InvalidEvent
from streams_app.event import Event
from streams_app.outbox import write
from streams_app.tracking import hooks
from streams_app.tracking.capture import publish_open_captures
from streams_app.tracking.tracker import Condition, Tracker

Id = str | int | UUID
Duration = float | timedelta
Function = TypeVar("Function", bound=Callable[..., Any])
_EVENT_ARGUMENTS = ("type", "data", "business_id", "key", "delay", "at")


def _seconds(duration: object, name: str) -> float:
    try:
        return clock.to_seconds(duration, name)
    except (TypeError, ValueError) as error:
        raise ImproperlyConfigured(str(error)) from None


def _is_names(names: object) -> bool:
    return (
        isinstance(names, list | tuple)
        and bool(names)
        and all(isinstance(name, str) and name for name in names)
    )


def _arguments_of(event: object) -> tuple[Any, ...]:
    if not (isinstance(event, Mapping) and {"type", "data"} <= event.keys() <= {*_EVENT_ARGUMENTS}):
        raise InvalidEvent(
            "Each event must be a dict with 'type' and 'data', and optionally "
            "'business_id', 'key', 'delay' or 'at'."
        )
    return tuple(map(event.get, _EVENT_ARGUMENTS))


class Stream:
    def __init__(
        self,
        name: str,
        partitions: int = 1,
        keep: int = 100_000,
        type_field: str | None = None,
        business_id_field: str | None = None,
        key_field: str | None = None,
        *,
        max_age: Duration | None = None,
    ) -> None:
        require_name(name, "stream")
        require_count(partitions, "partitions", MAX_PARTITIONS)
        require_count(keep, "keep", 10**12)
        flat = (type_field, business_id_field, key_field)
        require(
            all(field is None or _is_names([field]) for field in flat),
            "type_field, business_id_field and key_field must each be a field's name.",
        )
        self.name = name
        self.options = StreamOptions(
            name=name,
            partitions=partitions,
            keep=keep,
            type_field=type_field,
            business_id_field=business_id_field,
            key_field=key_field,
            max_age=None if max_age is None else _seconds(max_age, "max_age"),
        )
        registry.add_stream(self.options)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"

    def publish(
        self,
        type: str,
        data: Any,
        *,
        business_id: Id | None = None,
        key: Id | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        using: str | None = None,
    ) -> Event:
        """Write an event to the outbox, in the current transaction if there is one."""
        return self._publish([(type, data, business_id, key, delay, at)], using)[0]

    async def apublish(
        self,
        type: str,
        data: Any,
        *,
        business_id: Id | None = None,
        key: Id | None = None,
        delay: Duration | None = None,
        at: datetime | None = None,
        using: str | None = None,
    ) -> Event:
        return await sync_to_async(self.publish)(
            type, data, business_id=business_id, key=key, delay=delay, at=at, using=using
        )

    def publish_many(
        self, events: Iterable[Mapping[str, Any]], *, using: str | None = None
    ) -> list[Event]:
        """Publish all or none, in order. Each item is a dict of the arguments of `publish`."""
        return self._publish(map(_arguments_of, events), using)

    def _publish(self, events: Iterable[tuple[Any, ...]], using: str | None) -> list[Event]:
        alias = write.choose_alias(using)
        publish_open_captures()
        messages, scheduled, now = [], set(), None
        for event_type, data, business_id, key, delay, at in events:
            message = write.new_message(event_type, data, business_id, key)
            if delay is not None or at is not None:
                now = now or database_now(alias)
                if due := write.due_time(now, delay, at):
                    message = message._replace(time=due)
                    scheduled.add(message.id)
            messages.append(message)
        published = [message.to_event(self.name) for message in messages]
        write.insert(alias, self.options, messages, scheduled)
        return published

    def cancel(self, type: str, business_id: Id, *, using: str | None = None) -> bool:
        """Withdraw a delayed event. Return whether there was one that was not yet due."""
        return write.cancel(using, self.name, type, business_id)

    def track(
        self,
        model: type[Model],
        *,
        fields: Sequence[str],
        key: str = "pk",
        transitions: Mapping[str, Condition] | None = None,
        bulk: bool = True,
        name: str | None = None,
        no_previous: Sequence[str] = (),
    ) -> None:
        """Publish an event for each change to these fields, in the change's transaction."""
        require(
            isinstance(model, type) and issubclass(model, Model) and not model._meta.abstract,
            f"track() needs a model class that is not abstract, not {model!r}.",
        )
        require(_is_names(fields), f"fields must be a list of field names, not {fields!r}.")
        require(
            no_previous in ((), []) or _is_names(no_previous),
            f"no_previous must be a list of field names, not {no_previous!r}.",
        )
        require(_is_names([key]), f"key must be a field's name, not {key!r}.")
        if name is not None:
            require_name(name, "tracked model's")
        for event_type, condition in (transitions or {}).items():
            require(
                _is_names([event_type])
                and (callable(condition) or (isinstance(condition, Mapping) and condition)),
                f"Transition {event_type!r} needs a dict of field values, or a function.",
            )
        require(
            not any(t.model is model and t.stream == self.options for t in hooks.declared),
            f"{self!r} already tracks {model._meta.label}; each change would be published twice.",
        )
        hooks.track(
            Tracker(
                self.options,
                model,
                tuple(fields),
                key,
                dict(transitions or {}),
                bulk,
                name,
                tuple(no_previous),
            )
        )

    def handler(
        self,
        *types: str,
        group: str,
        once_per: str | Callable[[Event], Any] | None = None,
        max_attempts: int = 15,
        backoff: Sequence[Duration] = (1, 5, 30, 120, 600),
        timeout: Duration = 300,
        atomic: bool = True,
        batch: int | None = None,
        on_dead: Callable[[Event, Exception], Any] | None = None,
        rate: str | None = None,
        debounce: Duration | None = None,
    ) -> Callable[[Function], Function]:
        """Run the decorated function for each event of these types, once per business ID."""
        require(_is_names(types), 'handler() needs one or more event types, or "*" for all.')
        require(
            once_per is None or callable(once_per) or _is_names([once_per]),
            f"once_per must be the name of a data field, or a function, not {once_per!r}.",
        )
        require_count(max_attempts, "max_attempts", 1_000_000)
        require(
            isinstance(backoff, list | tuple) and backoff,
            f"backoff must be a list of waits in seconds, such as (1, 5, 30), not {backoff!r}.",
        )
        waits = tuple(_seconds(step, "Each backoff step") for step in backoff)
        limit = _seconds(timeout, "timeout")
        require(limit, "timeout must be more than 0 seconds.")
        if batch is not None:
            require_count(batch, "batch", MAX_BATCH)
        require(on_dead is None or callable(on_dead), "on_dead must be a function.")
        rate_limit = None if rate is None else RateLimit.parse(rate)
        quiet = None if debounce is None else _seconds(debounce, "debounce")
        require(quiet != 0, "debounce must be more than 0 seconds. Leave it out for none.")
        require(
            quiet is None or batch is None,
            "debounce runs only the last event of a burst, so it cannot go with batch.",
        )
        declared = registry.declare_group(self.options, group)

        def register(function: Function) -> Function:
            require(
                not isgeneratorfunction(function) and not isasyncgenfunction(function),
                f"{function!r} is a generator, so calling it would do nothing.",
            )
            declared.handlers.append(
                Handler(
                    function=function,
                    types=types,
                    once_per=once_per,
                    max_attempts=max_attempts,
                    backoff=waits,
                    timeout=limit,
                    atomic=atomic,
                    batch=batch,
                    on_dead=on_dead,
                    rate=rate_limit,
                    debounce=quiet,
                )
            )
            return function

        return register

    def group(
        self,
        name: str,
        start: str = "oldest",
        ordered: bool = True,
        strict: bool | None = None,
        using: str = "default",
        *,
        breaker: bool = True,
        renamed_from: str | None = None,
    ) -> None:
        """Set a group's options. A group that is only named by handlers has the defaults."""
        require(start in ("oldest", "new"), f'start must be "oldest" or "new", not {start!r}.')
        require(ordered or not strict, "strict=True keeps order, so it needs ordered=True.")
        require(isinstance(breaker, bool), f"breaker must be True or False, not {breaker!r}.")
        if renamed_from is not None:
            require_name(renamed_from, "group")
        options = GroupOptions(
            start=start,
            ordered=ordered,
            strict=strict,
            using=using,
            breaker=breaker,
            renamed_from=renamed_from,
        )
        group = registry.declare_group(self.options, name)
        require(
            not group.configured or group.options == options,
            f"Group {group} is declared twice with different options.",
        )
        group.options, group.configured = options, True
