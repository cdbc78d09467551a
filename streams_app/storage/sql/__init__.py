"""All raw SQL. It is used on hot paths, and where the ORM has no way to say the thing."""

from streams_app.storage.sql.direct import Meanwhile
from streams_app.storage.sql.direct import is_possible as offers_meanwhile
from streams_app.storage.sql.inbox import (
    has_failed_events,
    insert_processed,
    select_next_due,
    select_processed,
    select_stored,
)
from streams_app.storage.sql.outbox import (
    holds_relay_lease,
    insert_outbox,
    mark_sent,
    next_backlog,
    select_ready,
    still_scheduled,
)
from streams_app.storage.sql.statements import (
    SUPPORTED_VENDORS,
    DatabaseNow,
    database_now,
    is_read_only,
)
from streams_app.storage.sql.transactions import (
    forget_session_limits,
    guarded_transaction,
    restore_lock_wait,
    take_write_lock,
    transaction_is_doomed,
)

__all__ = [
    "SUPPORTED_VENDORS",
    "DatabaseNow",
    "Meanwhile",
    "database_now",
    "forget_session_limits",
    "guarded_transaction",
    "has_failed_events",
    "holds_relay_lease",
    "insert_outbox",
    "insert_processed",
    "is_read_only",
    "mark_sent",
    "next_backlog",
    "offers_meanwhile",
    "restore_lock_wait",
    "select_next_due",
    "select_processed",
    "select_ready",
    "select_stored",
    "still_scheduled",
    "take_write_lock",
    "transaction_is_doomed",
]
