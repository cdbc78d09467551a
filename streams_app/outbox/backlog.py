"""Which streams have rows to send."""

import time
from collections.abc import Iterator

from django.db import connections

from streams_app.core.clock import SECOND
from streams_app.db import outbox
from streams_app.db.dialects import dialect_of
from streams_app.db.leases import HeldLease
from streams_app.models import OutboxEvent

State = OutboxEvent.State
_RAISE_BY = 200
_LONGEST_RANGE = 20_000
_LOOK_BELOW_EVERY = 300.0


def _firsts(alias: str, state: int) -> Iterator[tuple[str, int, int]]:
    stream = ""
    while found := outbox.next_backlog(alias, state, stream):
        yield found
        stream = found[0]


def _waits(alias: str, unsent: dict[str, int]) -> dict[str, float]:
    waits = {name: max(wait / SECOND, 0) for name, _, wait in _firsts(alias, State.SCHEDULED)}
    return waits | dict.fromkeys([*unsent, *(name for name, *_ in _firsts(alias, State.LOST))], 0)


def _unsent(alias: str) -> dict[str, int]:
    return {stream: first for stream, first, _ in _firsts(alias, State.UNSENT)}


def waits(alias: str) -> dict[str, float]:
    """Each stream with rows to send, and the seconds until the first is due (0 if it is)."""
    return _waits(alias, _unsent(alias))


class Backlog:
    """The leading relay's `waits`, at a cost that does not grow with what it has sent.

    While any snapshot is open, PostgreSQL keeps every sent row in the index as unsent too. So the
    relay's lease records an ID to look above. IDs do not commit in order, so that passes an ID
    only when every transaction that was writing the outbox at the time has ended.
    """

    def __init__(self, lease: HeldLease) -> None:
        self.lease = lease
        self.alias = lease.alias
        self._candidate: tuple[int, set[str]] | None = None
        self._look_below_at = 0.0

    def waits(self) -> dict[str, float]:
        through, last, has_waiting = outbox.glance(self.alias, _RAISE_BY)
        # Someone may have emptied the table, or set a row back to unsent by hand.
        if last < through or time.monotonic() >= self._look_below_at:
            self._look_below_at = time.monotonic() + _LOOK_BELOW_EVERY
            if through:
                self.lease.save(sent_through=0)
            through, self._candidate = 0, None
        elif not has_waiting and last - through < _RAISE_BY:
            return {}
        settled = min(self._settled(last), last) if last - through >= _RAISE_BY else 0
        if through and last - through <= _LONGEST_RANGE:
            unsent = outbox.first_unsent_after(self.alias, through)
        else:
            unsent = _unsent(self.alias)
        if (higher := min([settled, *(first - 1 for first in unsent.values())])) > through:
            self.lease.save(sent_through=higher)
        return _waits(self.alias, unsent)

    def _settled(self, last: int) -> int:
        """An ID up to which every row has committed, or never will."""
        connection = connections[self.alias]
        writers = dialect_of(connection).writers(connection, outbox.OUTBOX)
        if writers is None:
            return 0
        if not writers:
            self._candidate = None
            return last
        earlier, self._candidate = self._candidate, (last, writers)
        if earlier and earlier[1] & writers:
            self._candidate = earlier
            return 0
        return earlier[0] if earlier else 0
