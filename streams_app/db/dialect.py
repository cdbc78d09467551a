"""What a database must say in its own words. The defaults suit those that need nothing special."""

import math
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import cache
from typing import Any, NamedTuple, TypeVar

from streams_app.core import clock
from streams_app.core.chunks import MIB
from streams_app.core.under_test import has_one_clock
from streams_app.db.statements import ROWS_PER_STATEMENT, fetch_hot, insert_rows, marks, numbers
from streams_app.models import ProcessedEvent

T = TypeVar("T")
LOCK_WAIT = 1
"""Seconds that a worker waits for a rival's lock before it turns to other events."""
CONNECT_TIMEOUT = 10
WORKER_OWNED = "STREAMS_WORKER_OWNED"
"""Set in the settings of a worker's own connections, which serve no request and no pool."""
PROCESSED = ProcessedEvent._meta.db_table
SKIP_APPLIED = "ON CONFLICT (business_hash, scope_hash) DO NOTHING"


class DedupRow(NamedTuple):
    """The columns of a `ProcessedEvent` that differ within a batch."""

    business_hash: int
    scope_hash: int
    data_hash: int
    generated_id: bool
    type: str
    business_id: str
    event_id: str
    attempt: int
    key_hash: int
    tenant: str
    version: int
    earlier_error: str = ""


DEDUP_COLUMNS = " ".join([*DedupRow._fields, "stream", "group", "processed_at"])
Shared = tuple[str, str, int]
"""The stream, group and time of a batch of dedup rows."""


class Ahead(NamedTuple):
    """The next event's dedup row, and its handler's timeout."""

    row: DedupRow
    shared: Shared
    timeout: float


class Chain(Enum):
    """What came of a commit that was to begin the next event's transaction."""

    UNSUPPORTED = "nothing was sent"
    BEGUN = "it has committed, and the next transaction has its dedup row"
    NOT_BEGUN = "it has committed, and the next transaction must be rolled back"


def idle_limit(timeout: float, users_limit: float) -> float:
    """Seconds that a transaction may idle. A user's limit of 0 means none."""
    # The margin lets a live worker's own watchdog act, and report, first.
    return min(timeout + 2, users_limit or math.inf)


def socket_of(descriptor: int) -> socket.socket:
    """A copy to close. The driver's own may be in use by another thread."""
    return socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM)


def session_values(connection: Any) -> dict[Any, Any]:
    """Empty again once the connection has been reopened."""
    session, values = vars(connection).get("streams_session", (None, None))
    if session is None or session is not connection.connection:
        connection.streams_session = (connection.connection, values := {})
    return values


def once_per_session(connection: Any, read: Callable[[Any], T]) -> T:
    """Remember what `read` says of the session, before we or user code have changed it."""
    if (value := session_values(connection).get(read)) is None:
        value = read(connection)
        session_values(connection)[read] = value
    return value


class Dialect(ABC):
    server_clock: str
    """In microseconds since the epoch."""
    server = "0"
    """A number that changes when the server restarts, or another one takes its place."""
    can_return_from_update = True
    quote = '"'
    concatenation = "{} || {}"
    byte_length = "OCTET_LENGTH"
    largest_stored_entry = 64 * MIB
    seek = "="
    """The comparison that starts a short, ordered read of an index at some value."""

    def columns(self, names: str) -> str:
        return ", ".join(f"{self.quote}{name}{self.quote}" for name in names.split())

    @abstractmethod
    def name(self, connection: Any) -> str: ...

    def system_and_lineage(self, connection: Any, table: str) -> tuple[str, str]:
        """What a server shares with its replicas alone, and what a dump of the table loses."""
        return "", ""

    def connection_options(self) -> dict[str, Any]:
        """For a worker's connections, unless the user has set them."""
        return {}

    def begin_session(self, connection: Any, *, writes: bool) -> None:
        """For a worker's connection that has just been opened."""
        return

    def has_been_replaced(self, connection: Any) -> bool:
        """Whether a worker's session is still on a database that is gone."""
        return False

    def is_waiting(self, connection: Any) -> bool:
        """Whether another thread may be waiting for the server's answer."""
        return False

    def free_connections(self, connection: Any) -> int | None:
        """How many more the server would allow this user. None if there is no telling."""
        return None

    def writers(self, connection: Any, table: str) -> set[str] | None:
        """The open transactions that may have written to the table. None if there is no telling."""
        return None

    @abstractmethod
    def may_write(self, connection: Any, table: str) -> bool:
        """False on a replica, and for a user who may only read."""

    @abstractmethod
    def is_lock_error(self, error: BaseException) -> bool:
        """Whether the statement lost to another transaction, on a connection that still works."""

    def must_run_again(self, error: BaseException) -> bool:
        """Whether the server gave the transaction up for another's sake: a deadlock, say."""
        return False

    @abstractmethod
    def is_setup_error(self, error: BaseException) -> bool:
        """Whether a grant, a table or a column is missing."""

    @abstractmethod
    def cut_off(self, connection: Any) -> None:
        """End a connection's transaction and free its locks, while another thread is using it."""

    def take_write_lock(self, connection: Any) -> None:
        """For a transaction that will read and then write."""
        return

    def set_limits(self, connection: Any, timeout: float) -> None:
        """Let this transaction neither wait long for a frozen process nor, frozen, hold others."""
        return

    def restore_lock_wait(self, connection: Any) -> None:
        """Let user code inside such a transaction wait for locks as it usually would."""
        return

    def limit_lock_wait(self, connection: Any) -> str:
        """A condition for the relay's next statement, which then waits only briefly for a lock."""
        return "TRUE"

    def restore_session(self, connection: Any) -> None:
        """Undo any limit that outlives its transaction."""
        return

    def has_aborted(self, connection: Any) -> bool:
        """Whether the server has given up the transaction, unknown to Django."""
        return False

    def is_in_transaction(self, connection: Any) -> bool | None:
        """Whatever Django thinks. None if the driver cannot tell."""
        return None

    def may_have_begun_anew(self, connection: Any) -> bool:
        """Whether user code may have ended our transaction, so that this is another."""
        return bool(connection.settings_dict.get(WORKER_OWNED))

    def check_constraints(self, connection: Any) -> None:
        """Those that only a commit would check."""
        if connection.features.can_defer_constraint_checks:
            connection.check_constraints()

    def has_lost_statements(self, error: BaseException) -> bool:
        """Whether user code has dropped what we had prepared."""
        return False

    @abstractmethod
    def read_settings(self, connection: Any) -> tuple[str, ...]:
        """Those of the session's that can keep our own statements from working."""

    @abstractmethod
    def write_settings(self, connection: Any, values: tuple[str, ...]) -> None: ...

    def advance_sequences(self, connection: Any, tables: Sequence[str]) -> list[str]:
        """Move each past its table's highest ID. Return the tables that needed it."""
        return []

    def fetch_often(self, connection: Any, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        """For a worker's query that comes many times a second, with the same parameters."""
        return fetch_hot(connection, sql, params)

    def insert(
        self,
        connection: Any,
        table: str,
        columns: str,
        rows: Sequence[Sequence[Any]],
        *,
        stamped: bool = False,
    ) -> None:
        """One statement, which gives these distinct rows IDs in this order.

        If `stamped`, the rows lack the last column, which gets the time.
        """
        row = self.stamped_row(len(rows[0])) if stamped else ""
        insert_rows(connection, self.insert_template(table, columns), rows, row)

    def stamped_row(self, width: int) -> str:
        return f"({marks(width)}, {self.now})"

    @property
    def now(self) -> str:
        return str(clock.now()) if has_one_clock() else self.server_clock

    @cache  # noqa: B019
    def insert_template(self, table: str, columns: str) -> str:
        return f"INSERT INTO {table} ({self.columns(columns)}) VALUES {{}}"

    def insert_dedup(
        self, connection: Any, rows: Sequence[DedupRow], shared: Shared, timeout: float
    ) -> bool:
        """Insert the missing rows and say whether all were. User code may run straight after."""
        template, inserted = self._dedup_template(connection), 0
        for start in range(0, len(rows), ROWS_PER_STATEMENT):
            chunk = rows[start : start + ROWS_PER_STATEMENT]
            inserted += insert_rows(connection, template, [row + shared for row in chunk])
        return inserted == len(rows)

    def commit_and_chain(self, connection: Any, ahead: Ahead) -> Chain:
        """End the innermost `atomic` block's work, and begin the next event's in the same block."""
        return Chain.UNSUPPORTED

    def _dedup_template(self, connection: Any) -> str:
        columns = self.columns(DEDUP_COLUMNS)
        return f"INSERT INTO {PROCESSED} ({columns}) VALUES {{}} {SKIP_APPLIED}"

    def table_of(self, values: Sequence[int]) -> str:
        """For a FROM: the table `listed`, with these values in its column `n`."""
        return f"({' UNION ALL '.join(f'SELECT {value:d} AS n' for value in values)}) AS listed"

    def look_up(self, select: str, column: str, values: Iterable[int]) -> str:
        """Complete a `SELECT … WHERE` for the rows that have one of these values in an index."""
        return f"{select} {column} IN ({numbers(values)})"

    def number_rows(self, ids: Sequence[int], first: int) -> tuple[str, str]:
        """For an UPDATE: an expression that counts these rows from `first`, and its WHERE."""
        cases = " ".join([f"WHEN {row:d} THEN {place}" for place, row in enumerate(ids)])
        return f"{first:d} + CASE id {cases} END", f"WHERE id IN ({numbers(ids)})"
