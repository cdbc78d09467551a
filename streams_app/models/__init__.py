from streams_app.models.control import (
    ActionSubject,
    DatabaseToken,
    GroupRecord,
    HandlerPeriod,
    HandlerState,
    Lease,
    OperatorAction,
    StreamRecord,
    Tally,
)
from streams_app.models.inbox import (
    CompactedEvent,
    DeadLetter,
    FailedEvent,
    ProcessedEvent,
    StoredEvent,
)
from streams_app.models.outbox import (
    Backfill,
    ErasedRange,
    OutboxEvent,
    PartitionCursor,
    ScheduledEvent,
    ScheduleState,
)
from streams_app.models.pages import Overview, PendingEntry, Timeline
from streams_app.models.progress import AuditRecord, Checkpoint, SkipMark
from streams_app.models.results import TaskRecord

__all__ = [
    "ActionSubject",
    "AuditRecord",
    "Backfill",
    "Checkpoint",
    "CompactedEvent",
    "DatabaseToken",
    "DeadLetter",
    "ErasedRange",
    "FailedEvent",
    "GroupRecord",
    "HandlerPeriod",
    "HandlerState",
    "Lease",
    "OperatorAction",
    "OutboxEvent",
    "Overview",
    "PartitionCursor",
    "PendingEntry",
    "ProcessedEvent",
    "ScheduleState",
    "ScheduledEvent",
    "SkipMark",
    "StoredEvent",
    "StreamRecord",
    "Tally",
    "TaskRecord",
    "Timeline",
]
