"""Forget departed workers, idle destinations, and old counters, erasures and results."""

from collections.abc import Mapping
from functools import partial

from django.db.models import Q, QuerySet

from streams_app.broker import KeyState, StreamKey
from streams_app.conf import DAY, get_settings
from streams_app.core.declarations import registry
from streams_app.db import catalog, counters, periods, results
from streams_app.db.aliases import home_alias
from streams_app.db.clock import DatabaseNow
from streams_app.db.leases import WORKER_PREFIX
from streams_app.models import HandlerState, Lease
from streams_app.outbox import purge
from streams_app.runtime.leader.batches import delete, raw_delete

LiveWorkers = Mapping[tuple[str, str], Mapping[str, object]]


def remove_consumers(stream: str, key: StreamKey, state: KeyState, workers: LiveWorkers) -> None:
    for group in state.groups:
        # Another service's consumers are its own business.
        if registry.find_group(stream, group):
            live = list(workers.get((stream, group), ()))
            key.remove_consumers(group, get_settings().claim_after * 2, live)


def prune(deadline: float) -> bool:
    workers = Lease.objects.using(home_alias()).filter(name__startswith=WORKER_PREFIX)
    # In one statement, since a new worker may take one of these names at any moment.
    raw_delete(workers.filter(expires_at__lt=DatabaseNow(-DAY)))
    idle = _idle_destinations()  # Asked again, since a worker may use one at any moment.
    more = delete(idle, deadline, lambda batch: raw_delete(batch & idle))
    more |= delete(counters.expired(), deadline) | delete(periods.expired(), deadline)
    more |= delete(purge.expired(), deadline)
    return any([_prune_results(deadline), periods.merge_some(), more])


def _prune_results(deadline: float) -> bool:
    """A business ID outlives its result, as a dedup row would."""
    settings = get_settings()
    old = results.expired(settings.keep_processed, is_blanked=False)
    more = delete(old.filter(scope_hash=None), deadline)
    more |= delete(old.exclude(scope_hash=None), deadline, partial(results.blank, stand_in=""))
    erased = results.expired(settings.keep_processed, is_blanked=True).filter(scope_hash=None)
    more |= delete(erased, deadline)
    if settings.keep_business_ids is not None:
        more |= delete(results.expired(settings.keep_business_ids, is_blanked=True), deadline)
    return more


def _idle_destinations() -> "QuerySet[HandlerState]":
    """A destination keeps its row only while a rate, a failure or a parked event needs it."""
    idle = catalog.handler_states().exclude(destination=None)
    idle = idle.filter(breaker_holds=None, rate_holds=None)
    rates = (handler.rate for group in registry.groups() for handler in group.handlers)
    longest = max([rate.period / rate.starts for rate in rates if rate], default=0)
    idle = idle.filter(started_at__lt=DatabaseNow(-longest - 60))
    return idle.filter(Q(failed_keys=[]) | Q(next_probe_at__lt=DatabaseNow(-DAY)))
