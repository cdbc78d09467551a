"""Give a worker a stable name that no live worker shares."""

import itertools
import re
import socket
from collections.abc import Callable, Iterator, Sequence

from streams_app.conf import get_settings
from streams_app.core.declarations import Group
from streams_app.db.aliases import home_alias
from streams_app.db.leases import WORKER_PREFIX, HeldLease
from streams_app.errors import Refused


def lease_on(name: str, groups: Sequence[Group] = ()) -> HeldLease:
    serves = [[*group.stored_as, group.subscriptions, group.queued_by] for group in groups]
    return HeldLease(home_alias(), WORKER_PREFIX + name, get_settings().claim_after, serves)


def _candidates(given: str | None) -> Iterator[str]:
    if given is None:
        host = re.sub(r"[^\w.-]", "-", socket.gethostname())[:80]
        return (f"{host}-{number}" for number in itertools.count(1))
    # `--name` cannot hold a plus sign, so these are nobody else's.
    return itertools.chain([given], (f"{given}+{number}" for number in itertools.count(2)))


def take_lowest_free(given: str | None, groups: Sequence[Group]) -> HeldLease:
    leases = (lease_on(name, groups) for name in _candidates(given))
    return next(lease for lease in leases if lease.acquire())


def take_exactly(
    name: str, groups: Sequence[Group], stopped_within: Callable[[float], bool]
) -> HeldLease:
    lease = lease_on(name, groups)
    # A holder that has died stops renewing, and its lease runs out.
    expiry = lease.expiry()
    while not lease.acquire():
        if lease.expiry() != expiry or stopped_within(0.2):
            raise Refused(f"A live worker is already named {name!r}. Choose another --name.")
    return lease


def worker_name(lease: HeldLease) -> str:
    return lease.name.removeprefix(WORKER_PREFIX)
