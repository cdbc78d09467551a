"""Forget departed workers and old counters."""

from collections.abc import Mapping

from streams_app.broker import KeyState, StreamKey
from streams_app.conf import DAY, get_settings
from streams_app.core.declarations import registry
from streams_app.db import counters
from streams_app.db.aliases import home_alias
from streams_app.db.clock import DatabaseNow
from streams_app.db.leases import WORKER_PREFIX
from streams_app.models import Lease, Tally
from streams_app.runtime.leader.batches import delete

LiveWorkers = Mapping[tuple[str, str], Mapping[str, object]]


def remove_consumers(stream: str, key: StreamKey, state: KeyState, workers: LiveWorkers) -> None:
    for group in state.groups:
        # Another service's consumers are its own business.
        if registry.find_group(stream, group):
            live = list(workers.get((stream, group), ()))
            key.remove_consumers(group, get_settings().claim_after * 2, live)


def prune(deadline: float) -> bool:
    counts = Tally.objects.using(home_alias()).filter(minute__lt=counters.this_minute() - 24 * 60)
    workers = Lease.objects.using(home_alias()).filter(name__startswith=WORKER_PREFIX)
    # In one statement, since a new worker may take one of these names at any moment.
    workers.filter(expires_at__lt=DatabaseNow(-DAY))._raw_delete(workers.db)  # type: ignore[attr-defined]
    return delete(counts, deadline)
