"""Give a worker a stable name that no live worker shares."""

import itertools
import re
import socket
from collections.abc import Callable, Sequence

from streams_app.conf import get_settings
from streams_app.declarations import Group
from streams_app.errors import Refused
from streams_app.storage.databases import home_alias
from streams_app.storage.leases import WORKER_PREFIX, HeldLease


def lease_name(
    name: str | None, groups: Sequence[Group], stopped_within: Callable[[float], bool]
) -> HeldLease:
    serves = [[group.stream.name, group.name, group.subscriptions] for group in groups]

    def lease_for(name: str) -> HeldLease:
        return HeldLease(home_alias(), WORKER_PREFIX + name, get_settings().claim_after, serves)

    if name is None:
        host = re.sub(r"[^\w.-]", "-", socket.gethostname())[:80]
        leases = (lease_for(f"{host}-{slot}") for slot in itertools.count(1))
        return next(lease for lease in leases if lease.acquire())
    lease = lease_for(name)
    # A holder that has died stops renewing, and its lease runs out.
    expiry = lease.expiry()
    while not lease.acquire():
        if lease.expiry() != expiry or stopped_within(0.2):
            raise Refused(f"A live worker is already named {name!r}. Choose another --name.")
    return lease


def consumer_name(lease: HeldLease, thread: int) -> str:
    worker = lease.name.removeprefix(WORKER_PREFIX)
    return worker if thread == 1 else f"{worker}#{thread}"
