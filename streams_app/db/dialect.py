"""What a database must say in its own words. The defaults suit those that need nothing special."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import cache
from typing import Any, NamedTuple, TypeVar

from streams_app.core.chunks import MIB
from streams_app.db.statements import ROWS_PER_STATEMENT, fetch_hot, insert_rows, numbers
from streams_app.models import ProcessedEvent

T = TypeVar("T")
LOCK_WAIT = 1
"""Seconds that a worker waits for a rival's lock before it turns to other events."""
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


DEDUP_COLUMNS = " ".join([*DedupRow._fields, "stream", "group", "processed_at"])
Shared = tuple[str, str, int]
"""The stream, group and time of a batch of dedup rows."""


class Ahead(NamedTuple):
    """The next event's dedup row, and its handler's timeout."""

    row: DedupRow
    shared: Shared
    timeout: float


class Lazy(Enum):
    """What came of asking for a commit that does not wait for the disk."""

    NO = "it will commit as usual"
    ASKED = "it is yet to commit"
    COMMITTED = "it has committed"
    CHAINED = "it has committed, and the next transaction has its dedup row"
    NOT_CHAINED = "it has committed, and the next transaction must be rolled back"


def idle_limit(timeout: float, users_limit: float) -> float:
    """Seconds that a transaction may idle. A user's limit of 0 means none."""
    # The margin lets a live worker's own watchdog act, and report, first.
    return min(timeout + 2, users_limit or math.inf)


def has_session_value(connection: Any) -> bool:
    session = getattr(connection, "streams_session", [None])[0]
    return session is not None and session is connection.connection


def once_per_session(connection: Any, read: Callable[[Any], T]) -> T:
    """Remember what `read` says of the session's settings, before we have changed any."""
    if not has_session_value(connection):
        value = read(connection)
        connection.streams_session = (connection.connection, value)
    return connection.streams_session[1]


class Dialect(ABC):
    now: str
    """The server's clock, in microseconds since the epoch."""
    server = "0"
    """A number that changes when the server restarts, or another one takes its place."""
    can_return_from_update = True
    quote = '"'
    byte_length = "OCTET_LENGTH"
    largest_stored_entry = 64 * MIB
    seek = "="
    """The comparison that starts a short, ordered read of an index at some value."""

    def columns(self, names: str) -> str:
        return ", ".join(f"{self.quote}{name}{self.quote}" for name in names.split())

    @abstractmethod
    def name_and_system(self, connection: Any) -> tuple[str, str]:
        """The database's real name, and what its server shares with its replicas alone."""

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

    def fetch_often(self, connection: Any, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        """For a worker's query that comes many times a second, with the same parameters."""
        return fetch_hot(connection, sql, params)

    def insert_many(
        self, connection: Any, table: str, columns: str, rows: Sequence[Sequence[Any]]
    ) -> None:
        """One statement, which gives them their IDs in this order."""
        insert_rows(connection, self.insert_template(table, columns), rows)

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

    def commit_lazily(self, connection: Any, ahead: Ahead | None) -> Lazy:
        return Lazy.NO

    def all_applied(self, rows: Sequence[DedupRow]) -> str:
        """A condition: these dedup rows, which may have committed lazily, have survived."""
        return "1 = 1"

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
