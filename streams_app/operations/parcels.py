"""Send a range to another service's group, whose housekeeping then replays it.

Only that service knows what its group has applied. So the producer leaves it a parcel: a Redis key
with all that the outbox has of the range's keys, and last the request.
"""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any
from uuid import uuid4

from streams_app.broker import Broker, StreamKey
from streams_app.broker.streams import PAGE, key_name
from streams_app.conf import get_settings
from streams_app.consumer.outboxes import load_rows
from streams_app.consumer.stored.held import PARCEL
from streams_app.consumer.stored.requeue import Request
from streams_app.core import chunks, codec
from streams_app.core.declarations import Group
from streams_app.core.entries import Entry, to_entry_id
from streams_app.core.hashing import UNPARTITIONED
from streams_app.db import identity, paging
from streams_app.db.aliases import outbox_aliases
from streams_app.errors import BrokerError, Refused
from streams_app.models import OutboxEvent, PartitionCursor
from streams_app.operations.replay import Replay, action_for
from streams_app.outbox.cursor import sent_rows

logger = logging.getLogger("streams_app")

_REQUEST = b"streams_app_request"
_PART_LOST = "Redis may have lost a part of the range. Run this again."
_LOCK_MILLISECONDS = 60_000


def key_of(broker: Broker, stream: str, group: str) -> StreamKey:
    return StreamKey(broker, stream, PARCEL, key_name(f"{stream}:replay:{group}", UNPARTITIONED))


def _range(alias: str, stream: str, since: datetime, until: datetime | None) -> list[int]:
    """The key of each event in it, as a hash."""
    cursors = PartitionCursor.objects.using(alias).filter(stream=stream)
    return [
        key_hash
        for partition in cursors.values_list("partition", flat=True)
        for _, _, time, key_hash in paging.each(
            sent_rows(alias, stream, partition), "position", "time", "key_hash"
        )
        if since <= time <= (until or time)
    ]


def _entries(alias: str, stream: str, key_hashes: set[int]) -> Iterator[list[bytes]]:
    token, outbox = identity.token_of(alias), OutboxEvent.objects.using(alias)
    for some in chunks.in_chunks(list(key_hashes)):
        found = outbox.filter(key_hash__in=some).values_list("id", "stream", "state")
        ids = [id_ for id_, *rest in found if rest == [stream, OutboxEvent.State.SENT]]
        for row in (row for rows in load_rows(alias, ids) for row in rows):
            message, first = row.to_message(), to_entry_id(row.first_position or row.position)
            message = message._replace(context=message.context._replace(first_entry=first))
            yield message.to_fields(codec.origin_text(token, row.id))


def _lock_of(key: StreamKey) -> str:
    return f"{get_settings().key_prefix}streams_app:sending:{key.name}"


@contextmanager
def _alone(key: StreamKey) -> Iterator[Callable[[], None]]:
    """Yield how to renew the lock. Taking a parcel drops all before it, so two must not mix."""
    holder = uuid4().hex

    def hold(milliseconds: int, *, take: bool = False) -> bool:
        return bool(key.broker.run("lock", [_lock_of(key)], holder, milliseconds, int(take)))

    def renew() -> None:
        if not hold(_LOCK_MILLISECONDS):
            raise Refused(_PART_LOST)

    if not hold(_LOCK_MILLISECONDS, take=True):
        raise Refused("Another range is being sent to this group. Try again in a minute.")
    try:
        yield renew
    finally:
        with suppress(BrokerError):
            hold(0)


def send(
    key: StreamKey,
    names: tuple[str, str],
    since: datetime,
    request: Request,
    actor: str,
    progress: Callable[[int], object],
) -> int:
    """`names` are the stream's and the group's. Return how many events the range has."""
    ranges = {alias: _range(alias, names[0], since, request.until) for alias in outbox_aliases()}
    if not (count := sum(map(len, ranges.values()))) or request.dry_run:
        return count
    entries = (e for alias, keys in ranges.items() for e in _entries(alias, names[0], set(keys)))
    asked = {
        "since": since.isoformat(),
        "until": request.until and request.until.isoformat(),
        "reapply": request.reapply,
        "out_of_order": request.out_of_order,
        "by": actor,
    }
    with _alone(key) as renew:
        action_for("/".join(names), since, request, actor).add(count)
        first, written = "", 0
        for done, fields in enumerate(entries):
            entry_id = key.call("XADD", "*", *fields).decode()
            first, written = first or entry_id, written + 1
            if not done % PAGE:
                key.call("PEXPIRE", int(get_settings().keep_outbox * 1000))
                renew()
            progress(done)
        renew()
        last = key.call("XADD", "*", _REQUEST, json.dumps(asked)).decode()
        # The lock can outlive entries: on another node of a Cluster, or on a lagging replica.
        if key.count_between(first or last, last, written + 1) <= written:
            key.delete([last])
            raise Refused(_PART_LOST)
    return count


def _drop_through(key: StreamKey, last: Entry) -> None:
    key.call("XTRIM", "MINID", last.id)
    key.delete([last.id])


def _first_request(key: StreamKey) -> Entry | None:
    """None while a producer is still writing."""
    newest, lock = key.newest(1), _lock_of(key)
    if not newest or key.broker.call(lock, "EXISTS", lock):
        return None
    request = next((entry for entry in key.each() if entry.fields[0] == _REQUEST), None)
    if request is None:  # Its producer was interrupted.
        _drop_through(key, newest[0])
    return request


def take(broker: Broker, group: Group) -> Iterator[None]:
    """Replay each parcel that waits for the group, with a pause after each part."""
    key = key_of(broker, *group.stored_as)
    while last := _first_request(key):
        try:
            asked = json.loads(last.fields[1])
            since, until = (
                asked[n] and datetime.fromisoformat(asked[n]) for n in ("since", "until")
            )
            flags: Any = {name: asked[name] is True for name in ("reapply", "out_of_order")}
            actor = f"{asked['by']}, in the producer"
        except (LookupError, TypeError, ValueError):
            logger.error("%s holds a request that cannot be read. It is dropped.", key.name)
        else:
            replay = Replay(broker, group, since, Request(until=until, **flags))
            pages = ((key, page) for page in key.pages("-", f"({last.id}"))
            for _ in replay.steps(actor, pages):
                yield
                if not key.entries(last.id, last.id, 1):  # Another leader has finished it.
                    return
            outcome = ", ".join(f"{count:,} {name}" for name, count in replay.counts.items())
            logger.warning("The producer has sent %s a range again: %s", group, outcome)
        _drop_through(key, last)
