"""Free what dead workers held, so that nobody has to wait `CLAIM_AFTER` for it."""

from collections.abc import Sequence
from contextlib import suppress

from streams_app.broker import Broker, GroupReader
from streams_app.consumer.stored.claims import expire_claims_of
from streams_app.core.declarations import Group
from streams_app.db.aliases import home_alias
from streams_app.db.leases import WORKER_PREFIX, dead_workers_here
from streams_app.errors import BrokerError, BrokerUnavailable
from streams_app.runtime import naming
from streams_app.runtime.instructions import Instructions


def release(own_name: str, groups: Sequence[Group], instructions: Instructions) -> None:
    """What is under our own name is a predecessor's, and so is that of this machine's dead."""
    ours = {group.stored_as for group in groups}
    dead = [
        lease.name.removeprefix(WORKER_PREFIX)
        for lease in dead_workers_here(home_alias())
        # One that served other groups is left to the command that serves them.
        if {(stream, group) for stream, group, *_ in lease.serves} <= ours
    ]
    # While we hold their names, no new worker can start under one.
    leases = [lease for lease in map(naming.lease_on, dead) if lease.acquire()]
    names = {own_name, *map(naming.worker_name, leases)}
    for group in groups:
        expire_claims_of(group, names)
    with Broker() as broker, suppress(BrokerUnavailable):
        for group in groups:
            for partition in instructions.partitions(group):
                _release_entries(broker, group, partition, names)
    for lease in leases:
        lease.release()


def _release_entries(broker: Broker, group: Group, partition: int, names: set[str]) -> None:
    def reader(consumer: str) -> GroupReader:
        return GroupReader(broker, group.stream, group.stored_name, consumer)

    try:
        for consumer in reader("").consumers(partition):
            if consumer in names:
                reader(consumer).release_all(partition, started=True)
    except BrokerUnavailable:
        raise
    except BrokerError:  # The group's own thread will report what is wrong with its stream.
        return
