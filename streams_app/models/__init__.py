from streams_app.models.control import (
    ActionSubject,
    DatabaseToken,
    GroupRecord,
    HandlerState,
    Lease,
    OperatorAction,
    StreamRecord,
    Tally,
)
from streams_app.models.inbox import DeadLetter, FailedEvent, ProcessedEvent
from streams_app.models.outbox import Backfill, Lane, OutboxEvent, ScheduledEvent, ScheduleState
from streams_app.models.pages import Overview, PendingEntry, Timeline
from streams_app.models.progress import AuditRecord, Checkpoint

__all__ = [
    "ActionSubject",
    "AuditRecord",
    "Backfill",
    "Checkpoint",
    "DatabaseToken",
    "DeadLetter",
    "FailedEvent",
    "GroupRecord",
    "HandlerState",
    "Lane",
    "Lease",
    "OperatorAction",
    "OutboxEvent",
    "Overview",
    "PendingEntry",
    "ProcessedEvent",
    "ScheduleState",
    "ScheduledEvent",
    "StreamRecord",
    "Tally",
    "Timeline",
]
