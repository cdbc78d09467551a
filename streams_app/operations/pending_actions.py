"""Release pending entries, or move them to the dead letters."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from django.db import transaction
from django.utils.translation import gettext as _

from streams_app.broker import Broker
from streams_app.broker.groups import RELEASED
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.outboxes import Outboxes
from streams_app.consumer.stored import decisions
from streams_app.consumer.stored.transitions import rows_on
from streams_app.consumer.stream.checkpoints import Checkpoints
from streams_app.core import codec
from streams_app.core.declarations import Group, registry
from streams_app.core.entries import id_order
from streams_app.db import catalog
from streams_app.errors import GroupChanged, GroupRefused, Refused
from streams_app.models import ActionSubject
from streams_app.operations import actions, dead_letters, pending
from streams_app.operations.actions import Action
from streams_app.operations.pending import Address, Pending
from streams_app.operations.waiting import make_dead_letter

Chosen = Mapping[Address, str]
"""Entries, each with the consumer that the operator saw it with."""
Step = Callable[[Pending, bool], ActionSubject | str]
"""Is told whether an earlier entry of the key stays pending. Text is a reason to leave it."""
_RECORD_EVERY = 100


def _by_partition(chosen: Chosen) -> Iterator[tuple[Address, dict[str, str]]]:
    parts: dict[Address, dict[str, str]] = defaultdict(dict)
    for address, consumer in chosen.items():
        parts[address._replace(entry_id="")][address.entry_id] = consumer
    return iter(parts.items())


def _walk(
    broker: Broker, where: Address, chosen: dict[str, str], action: Action, step: Step
) -> None:
    """One pass over the PEL, which shows what is ahead of each chosen entry."""
    options, last = registry.options_of(where.stream), max(map(id_order, chosen))
    staying: set[bytes | None] = set()
    changed: list[ActionSubject] = []
    try:
        for entry in pending.read(broker, where):
            info = entry.info
            if id_order(info.entry.id) > last:
                break
            # A deleted entry may have had any key.
            key = codec.order_key(options, info.entry) if info.entry.fields else None
            if chosen.get(info.entry.id) == info.consumer:
                del chosen[info.entry.id]
                result = step(entry, bool(key and staying & {key, None}))
                if not isinstance(result, str):
                    changed.append(result)
                    if len(changed) == _RECORD_EVERY:
                        full, changed = changed, []
                        action.changed(full)
                    continue
                action.leave(result)
            staying.add(key)
    finally:
        action.changed(changed)
    action.leave(_moved_on(), len(chosen))


def _moved_on() -> str:
    return _("They are no longer pending, or have passed to another consumer.")


def _subject(entry: Pending) -> ActionSubject:
    where = entry.address
    return actions.entry_subject((where.stream, where.group), entry.message, where.entry_id)


def _holders(chosen: Chosen) -> str:
    return f"pending entries of {', '.join(sorted(set(chosen.values()))[:20])}"


def release(broker: Broker, chosen: Chosen, actor: str) -> tuple[Action, int]:
    """Let live workers take them now. Each counts as redelivered, as it may have started.

    Also return how many have to wait for an earlier entry of their key.
    """
    action, behind = Action(actor, "release", _holders(chosen)), 0

    def step(entry: Pending, is_behind: bool) -> ActionSubject | str:
        nonlocal behind
        where, holder = entry.address, entry.info.consumer
        if holder == RELEASED:
            return _("They are released already.")
        if not entry.info.entry.fields:
            return _("They were deleted from the stream. A worker recovers them when it can.")
        if not where.reader(broker, holder).release(
            where.partition, [where.entry_id], started=True
        ):
            return _moved_on()
        group = registry.find_group(where.stream, where.group)
        behind += bool(is_behind and group and group.options.ordered)
        return _subject(entry)

    for where, entries in _by_partition(chosen):
        _walk(broker, where, entries, action, step)
    return action, behind


def move_to_dead_letters(broker: Broker, chosen: Chosen, actor: str) -> Action:
    action = Action(actor, "move to dead letters", _holders(chosen))
    for where, entries in _by_partition(chosen):
        if (group := dead_letters.running_group(where.stream, where.group)) is None:
            text = _("%(group)s is not declared here. Its own service keeps its dead letters.")
            action.leave(text % {"group": where.label}, len(entries))
        else:
            checkpoints = _established(broker, group, where)
            _walk(broker, where, entries, action, partial(_move, checkpoints, action.actor))
    return action


def _established(broker: Broker, group: Group, where: Address) -> Checkpoints:
    (reader := where.reader(broker)).serve([where.partition])
    checkpoints = Checkpoints(group, reader, Outboxes(group))
    try:
        checkpoints.establish()
    except (GroupChanged, GroupRefused) as error:
        raise Refused(str(error) or _("The group has just changed. Try again.")) from error
    return checkpoints


def _move(
    checkpoints: Checkpoints, actor: str, entry: Pending, is_behind: bool
) -> ActionSubject | str:
    group, where = checkpoints.group, entry.address
    delivery = Delivery(group, entry.info.entry)
    if is_behind and group.options.ordered and group.options.strict is not False:
        return _("An earlier entry for this key is pending. Deal with that one first.")
    event_type = delivery.message.type if delivery.message and not delivery.handler else ""
    if reason := dead_letters.no_handler(where.stream, where.group, event_type):
        return f"{reason} {_('Release the entry, and a worker skips it.')}"
    workers = catalog.live_workers().get(group.stored_as, ())
    if delivery.handler and delivery.handler.on_dead and entry.info.consumer in workers:
        return _("Their handlers may be running and succeed, which on_dead could not know.")
    moved = make_dead_letter(delivery, actor)
    row = rows_on(group.options.using).filter(identity=delivery.identity)
    subjects = actions.failed_subjects(row) if moved else []

    def acknowledge() -> None:
        note = checkpoints.commit([where.partition])[where.partition]
        checkpoints.acknowledge(checkpoints.reader, where.partition, [where.entry_id], note)
        if checkpoints.reader.was_anticipated:  # By its worker, which saw no dead letter yet.
            decisions.settle_moved(group)

    # In a caller's transaction, the dead letter is not safe until that commits.
    transaction.on_commit(acknowledge, using=group.options.using)
    if not subjects:
        return _("They had been applied or stored already, and are now acknowledged.")
    return subjects[0]
