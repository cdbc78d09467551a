"""Each schedule's progress, on the home alias."""

from django.db.models import QuerySet

from streams_app.core.declarations import registry
from streams_app.core.schedules import Schedule
from streams_app.db.aliases import home_alias
from streams_app.db.clock import database_now
from streams_app.db.transactions import guarded_transaction
from streams_app.models import ScheduleState


def state_of(schedule: Schedule) -> QuerySet[ScheduleState]:
    return ScheduleState.objects.using(home_alias()).filter(identity=schedule.identity)


def published_through() -> dict[Schedule, int]:
    """For the declared schedules that are on record."""
    known = dict(
        ScheduleState.objects.using(home_alias()).values_list("identity", "published_through")
    )
    return {s: known[s.identity] for s in registry.schedules() if s.identity in known}


def record() -> dict[Schedule, int]:
    """A new schedule owes its ticks from now on. Return each one's `published_through`."""
    if not registry.schedules():
        return {}
    while len(known := published_through()) < len(registry.schedules()):
        now = database_now(home_alias())
        new = [
            ScheduleState(identity=s.identity, published_through=now) for s in registry.schedules()
        ]
        with guarded_transaction(home_alias()):
            ScheduleState.objects.using(home_alias()).bulk_create(new, ignore_conflicts=True)
    return known
