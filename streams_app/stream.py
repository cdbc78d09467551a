"""The public face of a stream: publish to it, track models on it, and handle its events."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta, tzinfo
from inspect import isasyncgenfunction, isclass, isgeneratorfunction
from typing import Any, Protocol, Required, TypedDict, TypeVar, Unpack, cast, overload
from uuid import UUID

from asgiref.sync import sync_to_async
from django.db.models import Model

from streams_app.core import clock
from streams_app.core.arguments import (
    declaring,
    is_names,
    require,
    require_count,
    require_field_or_function,
    require_name,
    require_seconds,
    require_selector,
)
from streams_app.core.declarations import (
    MAX_BATCH,
    MAX_CONCURRENCY,
    MAX_PARTITIONS,
    GroupOptions,
    Handler,
    RateLimit,
    StreamOptions,
    is_pattern,
    registry,
)
from streams_app.core.event_types import EventType, Selector
from streams_app.core.jsontext import parse_json
from streams_app.core.schedules import SHORTEST_PERIOD, Schedule, clean_cron, clean_zone
from streams_app.db.clock import database_now
from streams_app.event import Event
from streams_app.outbox import drafts, write
from streams_app.outbox.drafts import NO_DATA, Draft
from streams_app.tracking import hooks
from streams_app.tracking.capture import publish_open_captures
from streams_app.tracking.tracker import Condition, Tracker

Id = str | int | UUID
Duration = float | timedelta
Function = TypeVar("Function", bound=Callable[..., Any])
Typed = TypeVar("Typed")
Second = TypeVar("Second")
Third = TypeVar("Third")
Argument = TypeVar("Argument")
Returned = TypeVar("Returned")
Headers = Mapping[str, Id | None]


class PublishOptions(TypedDict, total=False):
    business_id: Id | None
    key: Id | None
    delay: Duration | None
    at: datetime | None
    headers: Headers | None
    using: str | None


class HandlerOptions(TypedDict, total=False):
    group: Required[str]
    once_per: str | Callable[[Event], Any] | None
    max_attempts: int
    backoff: Sequence[Duration]
    timeout: Duration
    atomic: bool
    on_dead: Callable[[Event, Exception], Any] | None
    rate: str | None
    debounce: Duration | None
    destination: str | Callable[[Event], Any] | None
    on_start: Callable[[Event], Any] | None
    fallback: bool
    idempotent: bool


class Takes(Protocol[Argument]):
    """A decorator for a function that accepts that argument."""

    def __call__(
        self, function: Callable[[Argument], Returned], /
    ) -> Callable[[Argument], Returned]: ...


class Stream:
    """A named series of events. Publish to it, track models on it, and handle its events.

    Declare streams in an installed app's `streams.py`, which is imported at start-up. That
    contacts neither Redis nor a database.

    Args:
        name: The Redis key: up to 100 letters, digits or `_ . : - @ { }`.
        partitions: Up to 256, to spread the stream over the nodes of a Cluster. With more than
            one, the Redis keys are `name:0`, `name:1` and so on.
        keep: How many entries each Redis key keeps once no group needs them.
        type_field: For another producer's plain entries, the field that has the type. Without
            it the type is `""`, which only a `"*"` handler gets.
        business_id_field: The field that has their business ID. Without it, each entry is a new
            fact.
        key_field: The field that has their key. Without it, the key is the business ID.
        max_age: Seconds or a `timedelta`. Older entries leave Redis once no group needs them,
            however few there are.
        decoder: Reads entries of any other format. It gets a dict of bytes, and returns a dict
            with `type` and `data`, and optionally `business_id`, `key` and `headers`.
        keys_per_tenant: With `True`, the same key of two tenants counts as two keys.

    Raises:
        ImproperlyConfigured: An argument is invalid. The methods that declare something raise
            this too.
    """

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
        decoder: Callable[[dict[bytes, bytes]], Mapping[str, Any]] | None = None,
        keys_per_tenant: bool = False,
    ) -> None:
        require_name(name, "stream")
        require(
            isinstance(keys_per_tenant, bool),
            f"keys_per_tenant must be True or False, not {keys_per_tenant!r}.",
        )
        require_count(partitions, "partitions", MAX_PARTITIONS)
        require_count(keep, "keep", 10**12)
        flat = (type_field, business_id_field, key_field)
        require(
            all(field is None or is_names([field]) for field in flat),
            "type_field, business_id_field and key_field must each be a field's name.",
        )
        require(decoder is None or callable(decoder), "decoder must be a function.")
        require(not (decoder and any(flat)), "A decoder replaces the three *_field options.")
        self.name = name
        options = StreamOptions(
            name=name,
            partitions=partitions,
            keep=keep,
            type_field=type_field,
            business_id_field=business_id_field,
            key_field=key_field,
            max_age=None if max_age is None else require_seconds(max_age, "max_age"),
            decoder=decoder,
            keys_per_tenant=keys_per_tenant,
        )
        self.options = registry.add_stream(options)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"

    # Publishing

    @overload
    def publish(self, type: str, data: Any, **options: Unpack[PublishOptions]) -> Event[Any]: ...
    @overload
    def publish(self, type: Typed, **options: Unpack[PublishOptions]) -> Event[Typed]: ...
    def publish(
        self, type: Any, data: Any = NO_DATA, *, using: str | None = None, **options: Any
    ) -> Event[Any]:
        """Write an event to the outbox, in the current transaction if there is one.

        IDs and keys are strings, ints or UUIDs. `7` and `"7"` are the same, and case matters.

        Args:
            type: A name such as `"order.paid"`, or an instance of an event class.
            data: Anything that JSON can hold. Decimals, UUIDs, dates, times and durations become
                strings. Leave it out with an instance.
            business_id: Which fact this is. A group applies each type and business ID once. By
                default it is the event's own ID.
            key: Which entity it concerns. Events of one key are applied in order. By default it
                is the business ID.
            delay: Seconds or a `timedelta` after which the event is due.
            at: Instead of `delay`, an aware `datetime`. A time in the past means now.
            headers: Text that travels with the event, such as a request ID.
            using: The database alias whose transaction the event joins.

        Returns:
            The `Event`.

        Raises:
            InvalidEvent: Nothing was written. The data cannot be encoded, holds NaN, is nested
                more than 100 levels deep, or is more than 1 MiB as JSON, where a character
                outside ASCII takes six bytes. Or the type, business ID or key is empty, holds a
                NUL, or is longer than 255 characters.
            TransactionManagementError: It is unclear which of the open transactions to join.
        """
        return self._publish([Draft(type, data, **options)], using)[0]

    @overload
    async def apublish(
        self, type: str, data: Any, **options: Unpack[PublishOptions]
    ) -> Event[Any]: ...
    @overload
    async def apublish(self, type: Typed, **options: Unpack[PublishOptions]) -> Event[Typed]: ...
    async def apublish(self, type: Any, data: Any = NO_DATA, **options: Any) -> Event[Any]:
        """`publish` for async code, with the same arguments and errors."""
        return await sync_to_async(self.publish)(type, data, **options)

    @overload
    def publish_many(  # type: ignore[overload-overlap]
        self, events: Iterable[Mapping[str, Any]], *, using: str | None = None
    ) -> list[Event[Any]]: ...
    @overload
    def publish_many(
        self, events: Iterable[Typed], *, using: str | None = None
    ) -> list[Event[Typed]]: ...
    def publish_many(self, events: Iterable[Any], *, using: str | None = None) -> list[Event[Any]]:
        """Publish all of these events or none, in order and with few statements.

        Args:
            events: Each is an instance of an event class, or a dict of `publish`'s arguments.
            using: As for `publish`.

        Returns:
            The events, in the same order.

        Raises:
            InvalidEvent: As for `publish`. None was written.
        """
        return self._publish(map(Draft.of, events), using)

    def _publish(self, events: Iterable[Draft], using: str | None) -> list[Event[Any]]:
        alias = write.choose_alias(using)
        publish_open_captures()
        messages, data, scheduled, now = [], [], set(), None
        for draft in events:
            message, instance = drafts.to_message(self.options, draft)
            if draft.delay is not None or draft.at is not None:
                now = now or database_now(alias)
                if due := drafts.due_time(now, draft.delay, draft.at):
                    message = message._replace(time=due)
                    scheduled.add(message.id)
            messages.append(message)
            data.append(parse_json(message.data, "data") if instance is None else instance)
        written = write.insert(alias, self.options, messages, scheduled)
        return [one.to_event(self.name, data=own) for one, own in zip(written, data, strict=True)]

    def cancel(self, type: str | type, business_id: Id, *, using: str | None = None) -> bool:
        """Withdraw the current tenant's delayed event, in the current transaction.

        Args:
            type: Its type, or its class.
            business_id: The one that it was published with.
            using: The alias that it was published on. By default, every outbox is searched.

        Returns:
            `True` if it was not yet due by the database's clock. It is then never sent.

        Raises:
            InvalidEvent: The business ID is invalid, or the class is no event of this stream.
            TransactionManagementError: The event is on another alias than the open transaction.
        """
        return write.cancel(using, self.name, self._name_of(type), business_id)

    def _name_of(self, event_type: object) -> str:
        if isinstance(event_type, str):
            return event_type
        return drafts.declared_type(self.options, event_type).name

    # Declaring

    def event(
        self, name: str, /, *, version: int = 1, business_id: Selector = None, key: Selector = None
    ) -> Callable[[type[Typed]], type[Typed]]:
        """Make the decorated dataclass or Pydantic model the data of events of this type.

        Their data is then checked when it is published and when it is handled. This needs the
        `pydantic` extra.

        Args:
            name: The type, such as `"payment.received"`.
            version: Raise it when old data would no longer fit, and add an `upgrade`.
            business_id: The field that is the business ID, or a function of the instance.
            key: The same for the key.
        """
        require(
            is_names([name]), 'event() needs the type\'s name, as in @stream.event("order.paid").'
        )
        require(not is_pattern(name), f"{name!r} is a pattern, not a type's name.")
        require_count(version, "version", 999_999)

        def register(cls: type[Typed]) -> type[Typed]:
            require(
                drafts.is_model(cls),
                f"{cls!r} must be a dataclass or a Pydantic model. Put @dataclass below @event.",
            )
            require_selector(business_id, "business_id", cls)
            require_selector(key, "key", cls)
            known = self.options.event_types
            require(
                name not in known and not self.options.event_type_of(cls),
                f"{self!r} already has the type {name!r} or its class. Keep one class for each "
                "type, raise its version, and add an upgrade from the last.",
            )
            known[name] = EventType(
                name=name, cls=cls, version=version, business_id=business_id, key=key
            )
            return cls

        return register

    def upgrade(self, cls: type, /, *, from_version: int) -> Callable[[Function], Function]:
        """Let the decorated function turn old data into that of the next version.

        It takes and returns the data as JSON holds it. If it raises, or runs for more than ten
        seconds, the event becomes a dead letter.

        Args:
            cls: The event class.
            from_version: The version that the function is given.
        """
        with declaring():
            declared = drafts.declared_type(self.options, cls)
        require(
            type(from_version) is int and 1 <= from_version < declared.version,
            f"{declared.name!r} is at version {declared.version}, so it has no upgrade from "
            f"version {from_version!r}. Raise version= in its @event.",
        )

        def register(function: Function) -> Function:
            require(
                declared.upgrades.setdefault(from_version, function) is function,
                f"{declared.name!r} has two upgrades from version {from_version}.",
            )
            return function

        return register

    def schedule(
        self,
        type: object,
        data: Any = None,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str | tzinfo | None = None,
    ) -> None:
        """Publish an event at each tick of a cron expression, or of a period.

        Each tick is published once, however many workers there are.

        Args:
            type: As for `publish`.
            data: As for `publish`. By default it is `{}`.
            cron: Five fields: minute, hour, day, month and weekday. `@hourly`, `@daily`,
                `@weekly`, `@monthly` and `@yearly` work too.
            every: Instead of `cron`, seconds or a `timedelta`. Periods count from the start of
                1970 in UTC, so 15 minutes means :00, :15, :30 and :45.
            tz: The time zone of `cron`, such as `"Europe/Berlin"`. By default your `TIME_ZONE`.
        """
        require((cron is None) != (every is None), "schedule() needs either cron= or every=.")
        require(tz is None or every is None, "tz= goes with cron=. every= counts real time.")
        period = 0.0 if every is None else require_seconds(every, "every")
        require(
            every is None or period >= SHORTEST_PERIOD,
            f"every must be at least {SHORTEST_PERIOD} seconds.",
        )
        if data is None:
            data = {} if isinstance(type, str) or isclass(type) else type
        with declaring():
            message, _ = drafts.to_message(self.options, Draft(self._name_of(type), data))
        new = Schedule(
            stream=self.name,
            type=message.type,
            cron="" if cron is None else clean_cron(cron),
            zone=clean_zone(tz),
            every=round(period * clock.SECOND),
        )
        known = self.options.schedules
        if not (same := next((one for one in known if one.identity == new.identity), None)):
            known.append(same := new)
        require(message.data not in same.payloads, f"{message.type!r} has this schedule twice.")
        same.payloads.append(message.data)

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
        """Publish an event for each change to these fields, in the change's transaction.

        The types are `<name>.created`, `<name>.updated` and `<name>.deleted`.

        Args:
            model: Any model that is not abstract, also one of another package.
            fields: The fields to watch and to publish.
            key: The field whose value orders the events. It may follow foreign keys: with
                `"order__number"`, an order's lines stay in order with the order itself.
            transitions: Further types, each published when its condition has just become true.
                A condition is a dict of tracked values, or a function that gets them as Python
                objects. If that function raises, the write fails.
            bulk: With `False`, `update`, `bulk_create` and `bulk_update` publish nothing, except
                through a `TrackedQuerySet`.
            name: The first part of the types. By default, the model's name in lower case. Two
                models with one name need it, if they share a stream.
            no_previous: Fields whose old value is never published, such as an address. A change
                to them still makes an event.
        """
        require(
            isinstance(model, type) and issubclass(model, Model) and not model._meta.abstract,
            f"track() needs a model class that is not abstract, not {model!r}.",
        )
        require(is_names(fields), f"fields must be a list of field names, not {fields!r}.")
        require(
            no_previous in ((), []) or is_names(no_previous),
            f"no_previous must be a list of field names, not {no_previous!r}.",
        )
        require(is_names([key]), f"key must be a field's name, not {key!r}.")
        if name is not None:
            require_name(name, "tracked model's")
        for event_type, condition in (transitions or {}).items():
            require(
                is_names([event_type])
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

    @overload
    def handler(  # type: ignore[overload-overlap]
        self,
        first: type[Typed],
        second: type[Second] = ...,
        third: type[Third] = ...,
        /,
        *,
        batch: None = None,
        **options: Unpack[HandlerOptions],
    ) -> Takes[Event[Typed | Second | Third]]: ...
    @overload
    def handler(  # type: ignore[overload-overlap]
        self,
        first: type[Typed],
        second: type[Second] = ...,
        third: type[Third] = ...,
        /,
        *,
        batch: int,
        **options: Unpack[HandlerOptions],
    ) -> Takes[list[Event[Typed | Second | Third]]]: ...
    @overload
    def handler(
        self, *types: str | type, batch: None = None, **options: Unpack[HandlerOptions]
    ) -> Takes[Event[Any]]: ...
    @overload
    def handler(
        self, *types: str | type, batch: int, **options: Unpack[HandlerOptions]
    ) -> Takes[list[Event[Any]]]: ...
    def handler(  # type: ignore[misc]
        self,
        *types: str | type,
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
        destination: str | Callable[[Event], Any] | None = None,
        on_start: Callable[[Event], Any] | None = None,
        fallback: bool = False,
        idempotent: bool = False,
    ) -> Takes[Any]:
        """Run the decorated function for each event of these types, once per business ID.

        It takes an `Event`, and may be `async def`. If it raises, the event is retried; raise
        `Reject`, `Retry` or `Snooze` to choose otherwise.

        Args:
            types: Names, which may have the wildcards `*` and `?`, or event classes. Within a
                group, each type has one handler.
            group: The group's name. Every group gets every event of the stream.
            once_per: A data field, or a function of the event. The handler runs once for each of
                its values, instead of once for each type and business ID.
            max_attempts: How often the handler is tried before the event becomes a dead letter.
            backoff: The seconds before each retry, give or take 20%. The last repeats, so the
                defaults last about 100 minutes.
            timeout: The seconds that one attempt may take. Then it is interrupted, and its error
                shows where it was.
            atomic: With `True`, the handler's writes commit together with the record that it
                ran. With `False` it has no transaction, and runs again if its worker dies.
            batch: Up to 1,000. The handler then gets a list of at most that many events.
            on_dead: `on_dead(event, error)` runs in the transaction that makes the dead letter.
            rate: The most starts over all workers, such as `"5/s"`. The units are `s`, `m`, `h`
                and `d`.
            debounce: Seconds. The handler runs once a key has been quiet for that long, with
                its last event only.
            destination: What the handler calls, as a data field or a function of the event.
                Each destination has its own breaker, rate and turn.
            on_start: `on_start(event)` runs before each attempt's transaction, in autocommit, so
                others can see that the work has begun. If it raises, the attempt fails.
            fallback: With `True`, a `"*"` handler gets only the types that no other handler of
                its group does.
            idempotent: With `atomic=False`, this says that a repeat does no harm. Quick calls
                are then recorded in bulk, which is faster, and a crash repeats more of them.
        """
        with declaring():
            typed = {kind: self._name_of(kind) for kind in types if isclass(kind)}
        names = tuple(typed[kind] if isclass(kind) else kind for kind in types)
        require(is_names(names), 'handler() needs one or more event types, or "*" for all.')
        require_field_or_function(once_per, "once_per")
        require_field_or_function(destination, "destination")
        if len(typed) == len(types) == 1:
            require_selector(destination, "destination", types[0])
        require_count(max_attempts, "max_attempts", 1_000_000)
        require(
            isinstance(backoff, list | tuple) and backoff,
            f"backoff must be a list of waits in seconds, such as (1, 5, 30), not {backoff!r}.",
        )
        waits = tuple(require_seconds(step, "Each backoff step") for step in backoff)
        limit = require_seconds(timeout, "timeout")
        require(limit, "timeout must be more than 0 seconds.")
        if batch is not None:
            require_count(batch, "batch", MAX_BATCH)
        require(on_dead is None or callable(on_dead), "on_dead must be a function.")
        require(isinstance(atomic, int), f"atomic must be True or False, not {atomic!r}.")
        require(
            on_start is None or (callable(on_start) and atomic),
            "on_start must be a function. It runs before the transaction, so it needs atomic=True.",
        )
        require(not fallback or names == ("*",), 'A fallback handles the type "*", and no other.')
        rate_limit = None if rate is None else RateLimit.parse(rate)
        quiet = None if debounce is None else require_seconds(debounce, "debounce")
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
                    types=cast(tuple[str, ...], names),
                    typed=frozenset(typed.values()),
                    once_per=once_per,
                    max_attempts=max_attempts,
                    backoff=waits,
                    timeout=limit,
                    atomic=atomic,
                    batch=batch,
                    on_dead=on_dead,
                    rate=rate_limit,
                    debounce=quiet,
                    destination=destination,
                    on_start=on_start,
                    is_fallback=fallback,
                    idempotent=idempotent,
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
        concurrency: int | None = None,
    ) -> None:
        """Set a group's options. You need this call only to change one.

        Args:
            name: As its handlers give it. It must be unique on the stream, across all services.
            start: `"oldest"` begins with what Redis still holds. `"new"` skips what was
                published before the group was first registered, by `migrate` or a worker.
            ordered: With `False`, no event waits for another.
            strict: With `True`, every dead letter holds up its key. With `False`, none does. By
                default they do, unless your code gave the event up on purpose, or it is a
                conflict or cannot be decoded.
            using: The database alias of the handlers' transaction, and of the group's records.
                Only writes on this alias happen exactly once.
            breaker: With `False`, every failure uses an attempt, even while all events fail.
            renamed_from: The group's earlier name, whose position and records it keeps.
            concurrency: How many of its handlers run at once in each worker process, up to
                10,000. By default it is `--threads`, which is 1.
        """
        require(start in ("oldest", "new"), f'start must be "oldest" or "new", not {start!r}.')
        require(ordered or not strict, "strict=True keeps order, so it needs ordered=True.")
        require(isinstance(breaker, bool), f"breaker must be True or False, not {breaker!r}.")
        if renamed_from is not None:
            require_name(renamed_from, "group")
        if concurrency is not None:
            require_count(concurrency, f"The concurrency of group {name!r}", MAX_CONCURRENCY)
        options = GroupOptions(
            start=start,
            ordered=ordered,
            strict=strict,
            using=using,
            breaker=breaker,
            renamed_from=renamed_from,
            concurrency=concurrency,
        )
        group = registry.declare_group(self.options, name)
        require(
            not group.configured or group.options == options,
            f"Group {group} is declared twice with different options.",
        )
        group.options, group.configured = options, True
