from datetime import timedelta

from streams_app.core.clock import to_seconds


class Retry(Exception):
    """Raise this in a handler to roll back and try again. It uses an attempt.

    Args:
        after: Seconds or a `timedelta`. By default, the handler's `backoff` decides.
    """

    after: float | None = None  # A subclass may have an `__init__` of its own.

    def __init__(self, after: float | timedelta | None = None) -> None:
        self.after = None if after is None else to_seconds(after, "Retry(after=)")
        super().__init__("the handler asked to be run again")


class Snooze(Exception):
    """Raise this in a handler when it is too early. It rolls back, and uses no attempt.

    Args:
        after: Seconds or a `timedelta` until the event runs again.
    """

    after: float = 1.0

    def __init__(self, after: float | timedelta) -> None:
        self.after = to_seconds(after, "Snooze(after=)")
        super().__init__(f"Snoozed for {self.after:g} s")


class Reject(Exception):
    """Raise this in a handler to roll back and make the event a dead letter now.

    Later events of its key go on, unless the group has `strict=True`.

    Args:
        reason: What the operator will read.
    """

    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(reason)


class InvalidEvent(ValueError):
    """An event cannot be published as given, or an entry cannot be read as an event."""


class Conflict(Exception):
    """A business ID that was already applied came back with different data."""


class NotCommitted(Exception):
    """A handler returned normally from a transaction that could no longer commit."""


class MiddlewareError(Exception):
    """A middleware did not call `call_next` exactly once."""


class HandlerTimeout(Exception):
    """A handler ran past its `timeout`."""


class WorkerCrashed(Exception):
    """A process died while running only this event."""


class Overtaken(Exception):
    """A replay did not run, because a later event of its key had been applied meanwhile."""


class NotInOutbox(Exception):
    """An entry's outbox row is gone, so the database has lost the transaction that wrote it."""


class MovedByOperator(Exception):
    """An operator made the event a dead letter."""


class Cancelled(Exception):
    """An operator cancelled a task, or discarded its event."""


class Superseded(Exception):
    """Another worker, or an operator, has taken charge of a stored event."""


class Abandoned(BaseException):
    """A thread has passed its deadline and its work was taken away, so it must do nothing more."""


class SessionAltered(Exception):
    """User code left a setting on its connection under which our own statement failed."""


class Refused(Exception):
    """An operation cannot be done as asked. The message is written for the operator."""


class BrokerError(Exception):
    """Redis did not carry out a command, or may not have."""


class BrokerUnavailable(BrokerError):
    """Redis cannot be reached."""


class BrokerMisconfigured(BrokerUnavailable):
    """The settings do not fit this Redis, as with a wrong password. The message has the remedy."""


class BrokerFull(BrokerError):
    """Redis is at its `maxmemory`."""


class KeysApart(BrokerError):
    """The command's keys are on different shards."""


class GroupChanged(BrokerError):
    """The group was rewound or taken over, so what a consumer had read is void."""


class GroupMissing(GroupChanged):
    """The consumer group, or its whole stream, is not in Redis."""


class GroupRefused(BrokerError):
    """This database may not serve the group, until an operator decides."""


class GroupInUse(GroupRefused):
    """Other workers, or another server of the same database, had it a moment ago. That may pass."""
