"""Pause, resume, probe and retire groups, and give one a time range again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Q
from django.utils.translation import gettext as _

from streams_app.broker import Broker, StreamKey
from streams_app.consumer import dedup, key_queue
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.restore import delivery_of, in_first_sent_order
from streams_app.core.declarations import Group, registry
from streams_app.core.entries import to_position
from streams_app.core.text import suggest
from streams_app.db import catalog
from streams_app.db.aliases import outbox_aliases
from streams_app.db.clock import DatabaseNow
from streams_app.db.transactions import guarded_transaction
from streams_app.errors import Refused
from streams_app.models import FailedEvent, OutboxEvent
from streams_app.operations.audit import Action
from streams_app.operations.dead_letters import Rows
from streams_app.operations.status import all_streams

State = FailedEvent.State


def stream_keys(broker: Broker, stream: str) -> list[StreamKey]:
    streams = all_streams()
    if stream not in streams:
        raise Refused(f"Unknown stream {stream!r}.{suggest(stream, streams)}")
    return [StreamKey(broker, stream, partition) for partition in streams[stream]]


def declared_group(stream: str, name: str) -> Group:
    group = registry.find_group(stream, name)
    if group is None:
        hint = suggest(f"{stream}/{name}", map(str, registry.groups()))
        raise Refused(
            _("This project declares no group %(group)s.") % {"group": f"{stream}/{name}"} + hint
        )
    return group


def set_paused(stream: str, name: str, actor: str, *, paused: bool) -> None:
    group = declared_group(stream, name)
    if not catalog.group_record(stream, name).exists():
        catalog.record_declarations([group])
    Action(actor, "pause" if paused else "resume", f"group {group}")
    catalog.group_record(stream, name).update(paused=paused)


def probe(stream: str, name: str, actor: str) -> None:
    """Make the group's open breakers try an event now."""
    group = declared_group(stream, name)
    states = catalog.handler_states().filter(stream=stream, group=name).exclude(opened_at=None)
    if not states.update(next_probe_at=DatabaseNow()):
        raise Refused(_("No breaker of %(group)s is open.") % {"group": group})
    Action(actor, "probe", f"group {group}")


def retire(broker: Broker, stream: str, name: str, actor: str, *, force: bool) -> None:
    """Forget a group, so that the stream and the outbox no longer keep anything for it."""
    keys = stream_keys(broker, stream)
    states = [key.inspect() for key in keys]
    known = catalog.known_groups(stream).union(*(state.groups for state in states))
    if name not in known:
        raise Refused(f"Stream {stream!r} has no group {name!r}.{suggest(name, known)}")
    if workers := catalog.live_workers().get((stream, name)):
        raise Refused(f"The group has live workers ({', '.join(workers)}). Stop them first.")
    behind = any(
        state.length
        and (
            name not in state.groups or state.groups[name].acknowledged < to_position(state.last_id)
        )
        for state in states
    )
    if behind and not force:
        raise Refused("The group has events that it never handled. Pass --force to give them up.")
    Action(actor, "retire", f"group {stream}/{name}" + (", with a backlog" if behind else ""))
    for key in keys:
        key.destroy_group(name)
    catalog.group_record(stream, name).delete()
    catalog.handler_states().filter(stream=stream, group=name).delete()


@dataclass
class ReplayCounts:
    queued: int = 0
    already_handled: int = 0
    not_subscribed: int = 0


def _passed_by(broker: Broker, group: Group) -> Q:
    """What the group has yet to read will come in its turn; queuing it now would break order."""
    passed = Q(pk__in=[])
    for key in stream_keys(broker, group.stream.name):
        state = key.inspect()
        reached = state.groups[group.name].acknowledged if group.name in state.groups else 0
        trimmed = to_position(state.first_id) - 1 if state.first_id else 2**62
        passed |= Q(partition=key.partition, position__lte=max(reached, trimmed))
    return passed


def _range(
    broker: Broker, group: Group, since: datetime, until: datetime | None
) -> Iterator[list[Delivery]]:
    passed = _passed_by(broker, group)
    for alias in outbox_aliases():
        rows = OutboxEvent.objects.using(alias).filter(
            passed, state=OutboxEvent.State.SENT, stream=group.stream.name, time__gte=since
        )
        for chunk in in_first_sent_order(rows.filter(time__lte=until) if until else rows):
            yield [delivery_of(group, row) for row in chunk]


def replay_range(
    broker: Broker,
    group: Group,
    since: datetime,
    until: datetime | None,
    actor: str,
    *,
    reapply: bool,
    dry_run: bool,
    progress: Callable[[int], object],
) -> ReplayCounts:
    detail = f"group {group} from {since.isoformat()} to {until.isoformat() if until else 'now'}"
    action = (
        None if dry_run else Action(actor, "reapply range" if reapply else "replay range", detail)
    )
    counts = ReplayCounts()
    for deliveries in _range(broker, group, since, until):
        wanted = [delivery for delivery in deliveries if delivery.handler is not None]
        counts.not_subscribed += len(deliveries) - len(wanted)
        if not wanted:
            continue
        dedup.prepare(wanted)
        applied = dedup.find(wanted)
        # Only the event that was applied is applied again, never its duplicates.
        again = {
            d for d in applied if reapply and d.message and applied[d].event_id == d.message.id
        }
        stored, _occupied = key_queue.find(wanted)
        rows = key_queue.rows_on(group.options.using)
        resolved = rows.filter(identity__in=[d.identity for d in again], state=State.RESOLVED)
        stored -= set(resolved.values_list("identity", flat=True))
        todo = [d for d in wanted if d.identity not in stored and (d in again or d not in applied)]
        counts.queued += len(todo)
        counts.already_handled += len(wanted) - len(todo)
        if action is not None and todo:
            _queue(todo, again, resolved)
            action.done(len(todo))
        progress(counts.queued)
    return counts


def _queue(todo: list[Delivery], again: set[Delivery], resolved: Rows) -> None:
    """A resolved dead letter makes way for a new row, which goes in order with the others."""
    with guarded_transaction(resolved.db):
        resolved._raw_delete(resolved.db)  # type: ignore[attr-defined]
        key_queue.append(todo, apply_anyway=again)
