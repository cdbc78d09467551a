"""Space a handler's starts evenly, over all workers. With `destination=`, for each of those."""

import math
import time
from typing import Any

from django.db.models import ExpressionWrapper, F, QuerySet
from django.db.models.functions import Greatest

from streams_app.consumer.delivery import Delivery
from streams_app.consumer.gates import states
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
HOLDS = "rate_holds"
_WAKE_AHEAD, _WAKE_FOR = 0.02, 0.05
_WOKEN_AT_ONCE = 20


class Rate:
    """The time of the next start is in the database, so it outlives restarts and Redis's data.

    Runners call `take_start`, which keeps nothing here. The rest is the dispatcher's.
    """

    def __init__(self, group: Group, handler: Handler) -> None:
        assert handler.rate is not None
        self.group = group
        self.handler = handler
        self.interval = (handler.rate.period + MARGIN) / handler.rate.starts
        self.resting: dict[int, float] = {}
        """Until when what was woken last has yet to take its starts."""
        self._starts_at_once = max(int(_WAKE_FOR / self.interval), 1)
        self._woken_last = 0

    def take_start(self, delivery: Delivery) -> bool:
        """An event from Redis does not wait here, which would hold up others."""
        own = states.of_destination if self.handler.destination else states.of_handler
        row = states.rows([identity := own(delivery)])
        while not self._take(row):
            if (wait := self._wait(row)) is None:
                states.add_missing({identity: delivery})
            elif wait > (LONGEST_SLEEP if delivery.row else 0):
                return False
            else:
                time.sleep(max(wait, 0))
        return True

    def _take(self, row: "QuerySet[Any]") -> bool:
        due = row.filter(started_at__lte=DatabaseNow(-self.interval))
        on_time = ExpressionWrapper(F("started_at") + round(self.interval * SECOND), InstantField())
        try:
            return bool(due.update(started_at=Greatest(on_time, DatabaseNow(-CATCH_UP))))
        except DATABASE_ERRORS as error:
            if not is_lock_error(error):
                raise
            return False

    def _waits(self, rows: "QuerySet[Any]") -> dict[int, float]:
        soonest = rows.order_by("started_at").values_list("identity", "started_at", DatabaseNow())
        found = soonest[:_WOKEN_AT_ONCE]
        return {identity: (at - now).total_seconds() + self.interval for identity, at, now in found}

    def _wait(self, row: "QuerySet[Any]") -> float | None:
        return next(iter(self._waits(row).values()), None)

    def wake(self) -> float:
        """Make due those whose turn has come. Return the seconds until more may be."""
        now, own = time.monotonic(), self.group.handler_identity(self.handler)
        self.resting = {identity: until for identity, until in self.resting.items() if until > now}
        holding = catalog.handler_states().filter(handler_identity=own, **{HOLDS: True})
        wait = min(self.resting.values(), default=math.inf) - now
        if self.handler.destination:
            waits = self._waits(holding.exclude(identity__in=self.resting))
        elif self.resting or not (sharing := self._next_sharing(holding)):
            return wait
        else:
            waits = {own: self._wait(states.rows([own])) or 0}
        for identity, until_start in waits.items():
            if until_start > _WAKE_AHEAD * 1.5:
                return min(wait, until_start - _WAKE_AHEAD)
            self._wake([identity] if self.handler.destination else sharing)
            self.resting[identity] = (
                now + min(self._starts_at_once * self.interval, _WAKE_FOR) * 0.8
            )
            wait = 0
        return wait

    def _next_sharing(self, holding: "QuerySet[Any]") -> list[int]:
        """Tenants that share the handler's rate take turns."""
        names = holding.order_by("identity").values_list("identity", flat=True)
        count = min(self._starts_at_once, _WOKEN_AT_ONCE)
        return list(names.filter(identity__gt=self._woken_last)[:count] or names[:count])

    def _wake(self, identities: list[int]) -> None:
        each = max(self._starts_at_once // len(identities), 1) * (self.handler.batch or 1)
        for identity in identities:
            lot, self._woken_last = Parking(self.group, identity, Reason.RATE), identity
            lot.wake((ids := lot.first_ids(each + 1))[:each])
            if len(ids) <= each:
                states.let_go(identity, HOLDS, lot)
