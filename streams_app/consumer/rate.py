"""Space a handler's starts evenly, over all workers."""

import math
import time

from django.db.models import ExpressionWrapper, F
from django.db.models.functions import Greatest

from streams_app.consumer.stored.parking import Parking, Reason
from streams_app.core.clock import SECOND
from streams_app.core.declarations import Group, Handler
from streams_app.db import catalog
from streams_app.db.clock import DatabaseNow
from streams_app.db.errors import DATABASE_ERRORS, is_lock_error
from streams_app.models.fields import InstantField

MARGIN = 0.05
"""Seconds added to each period, since calls reach a service less evenly than they start."""
CATCH_UP = 0.02
"""A start may be this late without delaying the next. It is less than the margin."""
LONGEST_SLEEP = 0.05
_WAKE_AHEAD, _WAKE_FOR = 0.02, 0.1


class Rate:
    """The time of the next start is in the database, so it outlives restarts and Redis's data."""

    def __init__(self, group: Group, handler: Handler) -> None:
        assert handler.rate is not None
        self.group = group
        self.handler = handler
        self.interval = (handler.rate.period + MARGIN) / handler.rate.starts
        self.parking = Parking(group, handler, Reason.RATE)
        self.has_parked = False

    def take_start(self, *, stored: bool) -> bool:
        """An event from Redis neither waits here, which would hold others, nor jumps the queue."""
        if self.has_parked and not stored:
            return False
        while not self._take():
            wait = self._wait()
            if wait > (LONGEST_SLEEP if stored else 0):
                return False
            time.sleep(max(wait, 0))
        return True

    def _take(self) -> bool:
        state = catalog.handler_state(self.group, self.handler)
        due = state.filter(started_at__lte=DatabaseNow(-self.interval))
        on_time = ExpressionWrapper(F("started_at") + round(self.interval * SECOND), InstantField())
        try:
            return bool(due.update(started_at=Greatest(on_time, DatabaseNow(-CATCH_UP))))
        except DATABASE_ERRORS as error:
            if not is_lock_error(error):
                raise
            return False

    def _wait(self) -> float:
        state = catalog.read_handler_state(self.group, self.handler)
        return (state.started_at - state.now).total_seconds() + self.interval

    def wake(self) -> float:
        """Make due those whose turn has come. Return the seconds until more may be."""
        count = max(int(_WAKE_FOR / self.interval), 1) * (self.handler.batch or 1)
        ids = self.parking.first_ids(count)
        self.has_parked = bool(ids)
        if not ids:
            return math.inf
        if (wait := self._wait()) > _WAKE_AHEAD * 1.5:
            return wait - _WAKE_AHEAD
        self.parking.wake(ids)
        return 0
