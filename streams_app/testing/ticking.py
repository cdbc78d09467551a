"""Schedules, on a test's own time."""

from streams_app.db import schedules
from streams_app.db.aliases import home_alias
from streams_app.db.clock import database_now
from streams_app.outbox import ticks


class Ticking:
    """Only skipped time brings ticks, so no test depends on when it runs.

    How far it has come is kept in the database, so skips add up within a test and end with it.
    """

    def __init__(self) -> None:
        progress = schedules.record()
        self._schedules = list(progress)
        self._now = max([database_now(home_alias()), *progress.values()])

    def until_next(self) -> list[int]:
        return [schedule.next_after(self._now) - self._now for schedule in self._schedules]

    def let_pass(self, microseconds: int) -> None:
        before, self._now = self._now, self._now + microseconds
        for schedule in self._schedules:
            if (tick := schedule.latest(before, self._now)) is not None:
                ticks.publish(schedule, tick)
            schedules.state_of(schedule).update(published_through=self._now)
