"""Publish each schedule's latest tick, and sleep until the next."""

import logging
import math
import threading
import time

from streams_app.core.clock import SECOND
from streams_app.core.outages import current_traceback
from streams_app.core.schedules import Schedule
from streams_app.db import schedules
from streams_app.db.aliases import home_alias
from streams_app.db.clock import database_now
from streams_app.db.errors import DATABASE_ERRORS
from streams_app.db.loans import borrow
from streams_app.db.pool import ConnectionPool
from streams_app.outbox import ticks

logger = logging.getLogger("streams_app")

LOOK_EVERY = 30.0
"""Even with no tick near, since clocks drift and machines sleep."""


class Scheduler:
    """Every process with a relay has one. The leader's code may not have the newest schedules."""

    def __init__(self, pool: ConnectionPool, stop: threading.Event, *, burst: bool) -> None:
        self.pool = pool
        self.stop = stop
        self.burst = burst
        self._look_at = 0.0

    def step(self) -> bool:
        if (wait := self._look_at - time.monotonic()) > 0:
            self.stop.wait(min(wait, 0.02 if self.burst else 1))
            return False
        with borrow(self.pool, home_alias()):
            progress, now = schedules.record(), database_now(home_alias())
            began = time.monotonic()
            published = [self._publish(*each, now) for each in progress.items()]
        wait = min(schedule.next_after(now) - now for schedule in progress) / SECOND
        # A burst looks once, or a short period would keep it from ending.
        self._look_at = math.inf if self.burst else began + min(wait, LOOK_EVERY)
        return any(published)

    def _publish(self, schedule: Schedule, published_through: int, now: int) -> bool:
        tick = schedule.latest(published_through, now)
        try:
            return tick is not None and ticks.publish(schedule, tick)
        except DATABASE_ERRORS:
            raise
        except Exception:  # From a middleware. The tick stays owed.
            text = "The schedule of %s/%s failed:\n%s"
            logger.error(text, schedule.stream, schedule.type, current_traceback())
            return False
