"""Replay, edit and discard dead letters."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from django.db.models import Case, Count, F, Q, When
from django.utils.translation import gettext as _

from streams_app.consumer import key_queue
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.overtaking import overtaken, was_overtaken
from streams_app.core import clock, codec
from streams_app.core.declarations import Group, matches, registry
from streams_app.db import catalog
from streams_app.db.clock import DatabaseNow
from streams_app.db.transactions import guarded_transaction
from streams_app.errors import Refused, Superseded
from streams_app.models import FailedEvent
from streams_app.operations import selection
from streams_app.operations.actions import Action, failed_subjects
from streams_app.operations.editing import Editor
from streams_app.operations.selection import Rows

State = FailedEvent.State
Progress = Callable[[int], object]


def changed_meanwhile() -> str:
    return _("A worker or another operator has changed them meanwhile.")


def running_group(stream: str, name: str) -> Group | None:
    group = registry.find_group(stream, name)
    return group if group and group.handlers else None


def no_handler(stream: str, name: str, event_type: str) -> str:
    """Why no worker could ever run such an event, or "". An unreadable one has no type."""
    names = {"group": registry.label(stream, name), "type": event_type}
    if (group := running_group(stream, name)) is None:
        return _("This project no longer declares the group %(group)s.") % names
    if not event_type or group.handler_for(event_type):
        return ""
    if matches(event_type, catalog.wanted_types(group)):
        return ""
    return _("The group %(group)s has no handler for the type %(type)s.") % names


def replayable(rows: Rows) -> tuple[Rows, Counter[str]]:
    """Those that have a handler, and how many of the others there are for each reason."""
    left: Counter[str] = Counter()
    kinds = rows.order_by().values("stream", "group", "type").annotate(count=Count("id"))
    for kind in list(kinds):
        count = kind.pop("count")
        if reason := no_handler(*kind.values()):
            left[reason] += count
            rows = rows.exclude(**kind)
    return rows, left


def _back_in_queue(actor: str, *, out_of_order: bool) -> dict[str, Any]:
    # All are made due: a worker sends any that is not first in its queue to the back.
    return {
        # Before `line`, since MySQL assigns from left to right.
        "unless_overtaken": None if out_of_order else Case(When(line=None, then=True)),
        "state": State.WAITING,
        "line": F("home_line"),
        "due_at": DatabaseNow(),
        "attempts": 0,
        "crashes": 0,
        "decided_by": actor,
    }


def _change(rows: Rows, action: Action, values: dict[str, Any], progress: Progress | None) -> None:
    for versions in selection.version_chunks(rows.filter(state=State.DEAD)):
        with guarded_transaction(rows.db):
            chunk = selection.lock_unchanged(key_queue.rows_on(rows.db), versions)
            held = list(chunk.exclude(line=None).values_list("line", flat=True))
            chunk.update(version=F("version") + 1, updated_at=clock.now(), **values)
            action.changed(changed := failed_subjects(chunk))
        action.leave(changed_meanwhile(), len(versions) - len(changed))
        key_queue.promote(rows.db, held)
        if progress:
            progress(action.count)


def replay(
    rows: Rows, actor: str, progress: Progress | None = None, *, out_of_order: bool = False
) -> Action:
    """Without `out_of_order`, those that were overtaken stay dead letters."""
    name = "replay out of order" if out_of_order else "replay"
    action = Action(actor, name, f"dead letters on {rows.db}")
    rows, refused = replayable(rows.filter(state=State.DEAD))
    for reason, count in refused.items():
        action.leave(reason, count)
    if not out_of_order:
        action.leave(were_overtaken(), overtaken(rows).count())
        rows = rows.exclude(Q(was_overtaken(rows.db), line=None))
    _change(rows, action, _back_in_queue(action.actor, out_of_order=out_of_order), progress)
    return action


def were_overtaken() -> str:
    return _("Later events of the same key were already applied, or it is too long ago to tell.")


def discard(rows: Rows, actor: str, progress: Progress | None = None) -> Action:
    action = Action(actor, "discard", f"dead letters on {rows.db}")
    values = {"state": State.DISCARDED, "line": None, "decided_by": action.actor}
    _change(rows, action, values, progress)
    return action


def edit_and_replay(
    row: FailedEvent, text: str, actor: str, *, out_of_order: bool = False
) -> Action:
    alias, group = str(row._state.db), running_group(row.stream, row.group)
    if group is None:
        raise Refused(no_handler(row.stream, row.group, row.type))
    if not out_of_order and overtaken(key_queue.unchanged([row])).exists():
        raise Refused(_("A later event of this key was applied. Confirm a replay out of order."))
    delivery = Delivery(group, Editor.of(row).edited_entry(text))
    values = _back_in_queue(actor[:255], out_of_order=out_of_order)
    values |= key_queue.describing_columns(delivery)
    if reason := no_handler(row.stream, row.group, values["type"]):
        raise Refused(reason)
    if values["key"] != row.key:
        values["line"] = values["home_line"] = delivery.queue
    values["edited_fields"] = codec.dump_fields(delivery.entry.fields)
    with guarded_transaction(alias):
        try:
            key_queue.update(row, Q(state=State.DEAD), **values)
        except Superseded:
            raise Refused(edit_is_stale()) from None
        action = Action(actor, "edit and replay", f"dead letter on {alias}")
        action.changed(failed_subjects(key_queue.rows_on(alias).filter(id=row.id)))
    key_queue.promote(alias, [row.line])
    return action


def edit_is_stale() -> str:
    return _(
        "This dead letter has changed since you opened the editor. Your edit was not "
        "applied. Look at what it is now, and open the editor again if need be."
    )
