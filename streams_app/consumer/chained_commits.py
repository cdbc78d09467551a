"""Send a handler's COMMIT together with the next event's dedup row, which saves a round trip."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from streams_app.consumer import dedup
from streams_app.consumer.delivery import Run
from streams_app.db.dialect import Chain
from streams_app.db.dialects import dialect_of
from streams_app.db.transactions import may_commit_directly


class ChainedCommits:
    """One thread's.

    Between two chained events Django's `atomic` block stays open, as the transaction is. So
    nothing but the next handler's success can commit the dedup row that was written ahead.
    """

    def __init__(self) -> None:
        self._begun: tuple[Run, ExitStack, Any] | None = None

    def commit(
        self, connection: Any, block: ExitStack, following: Callable[[], Run | None]
    ) -> bool:
        """`block` is the open `atomic`. Return False if the commit is left to its end."""
        if not may_commit_directly(connection) or (run := following()) is None:
            return False
        result = dialect_of(connection).commit_and_chain(connection, dedup.ahead(run[0]))
        if result is Chain.BEGUN:
            connection.run_on_commit.pop()  # The one hook, which is ours.
            self._begun = (run, block.pop_all(), connection)
        elif result is Chain.NOT_BEGUN:
            connection.set_rollback(True)
        return result is not Chain.UNSUPPORTED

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
