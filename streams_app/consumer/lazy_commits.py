"""Commit a quick handler's transaction without waiting for the disk.

The next checkpoint waits once for all of them, and proves that they are still there. Where it can,
a commit also begins the next event's transaction, which saves a round trip.
"""

from contextlib import ExitStack
from typing import Any

from streams_app.consumer import dedup
from streams_app.consumer.delivery import Run
from streams_app.db.dialect import Lazy
from streams_app.db.dialects import dialect_of
from streams_app.db.transactions import may_commit_directly


class LazyCommits:
    """One thread's.

    Between two chained events Django's `atomic` block stays open, as the transaction is. So
    nothing but the next handler's success can commit the dedup row that was written ahead.
    """

    def __init__(self) -> None:
        self.last = Lazy.NO
        """How the latest run was committed."""
        self._begun: tuple[Run, ExitStack, Any] | None = None

    def commit(self, connection: Any, block: ExitStack, following: Run | None) -> bool:
        """`block` is the open `atomic`. Return False if the commit is left to its end."""
        ahead = dedup.ahead(following) if following and may_commit_directly() else None
        self.last = dialect_of(connection).commit_lazily(connection, ahead)
        if following and self.last is Lazy.CHAINED:
            connection.run_on_commit = []
            self._begun = (following, block.pop_all(), connection)
        elif self.last is Lazy.NOT_CHAINED:
            connection.set_rollback(True)
        return self.last in (Lazy.COMMITTED, Lazy.CHAINED, Lazy.NOT_CHAINED)

    def has_begun(self, run: Run) -> bool:
        return self._begun is not None and self._begun[0] is run

    def take(self, run: Run) -> ExitStack | None:
        """The run's open block, if its dedup row is written already."""
        if self._begun is None:
            return None
        (ahead, block, _), self._begun = self._begun, None
        assert ahead is run
        return block

    def roll_back(self) -> None:
        """The run that was begun will not start after all."""
        if self._begun is not None:
            (_, block, connection), self._begun = self._begun, None
            connection.set_rollback(True)
            block.close()
