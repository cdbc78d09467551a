"""Find, replay, edit and discard dead letters."""

from collections.abc import Callable, Iterator
from typing import Any

from django.db.models import Case, Count, F, Max, Min, Q, QuerySet, When
from django.utils.translation import gettext as _

from streams_app.consumer import key_queue
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.overtaking import overtaken, was_overtaken
from streams_app.core import clock, codec
from streams_app.core.declarations import Group, registry
from streams_app.core.hashing import hash64
from streams_app.db.clock import DatabaseNow
from streams_app.errors import Refused, Superseded
from streams_app.models import FailedEvent
from streams_app.operations import payloads
from streams_app.operations.actions import Action

State = FailedEvent.State
Rows = QuerySet[Any]
Progress = Callable[[int], object]
CHUNK = 500


def spellings(term: str) -> set[str]:
    """As typed, and without the spaces or quotes that come with copying."""
    text = term.encode(errors="replace").decode()
    return {text, text.strip(), text.strip().strip("\"'")}


def about(term: str) -> Q:
    """Rows with this business ID or key, in any of our tables."""
    hashes = set(map(hash64, spellings(term)))
    return Q(business_hash__in=hashes) | Q(key_hash__in=hashes)


def of_group(rows: Rows, name: str) -> Rows:
    """A renamed group's rows have its stored name."""
    renamed = [g for g in registry.groups() if g.name == name != g.stored_name]
    own = [Q(stream=group.stream.name, group=group.stored_name) for group in renamed]
    return rows.filter(Q(Q(group=name), *own, _connector=Q.OR))


def causes(rows: Rows) -> Rows:
    grouped = rows.order_by().values("cause", "stream", "group")
    totals = grouped.annotate(count=Count("id"), example=Max("id"))
    return totals.annotate(first=Min("updated_at"), last=Max("updated_at")).order_by(
        "-count", "cause"
    )


def id_chunks(rows: Rows, size: int = CHUNK) -> Iterator[list[int]]:
    """In the order in which they were stored. A row that comes back meanwhile is not met twice."""
    ids = list(rows.order_by("id").values_list("id", flat=True))
    return (ids[start : start + size] for start in range(0, len(ids), size))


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


def _change(rows: Rows, action: Action, values: dict[str, Any], progress: Progress | None) -> int:
    for ids in id_chunks(rows):
        chunk = key_queue.rows_on(rows.db).filter(id__in=ids, state=State.DEAD)
        held = list(chunk.exclude(line=None).values_list("line", flat=True))
        count = chunk.update(version=F("version") + 1, updated_at=clock.now(), **values)
        key_queue.promote(rows.db, held)
        action.done(count, ids)
        if progress:
            progress(action.count)
    return action.count


def in_order(rows: Rows) -> Rows:
    """Those that no later event of their key has overtaken."""
    return rows.exclude(Q(was_overtaken(rows.db), line=None))


def replay(
    rows: Rows, actor: str, progress: Progress | None = None, *, out_of_order: bool = False
) -> int:
    """Without `out_of_order`, those that were overtaken stay dead letters."""
    name = "replay out of order" if out_of_order else "replay"
    action = Action(actor, name, f"dead letters on {rows.db}")
    values = _back_in_queue(action.actor, out_of_order=out_of_order)
    return _change(rows if out_of_order else in_order(rows), action, values, progress)


def discard(rows: Rows, actor: str, progress: Progress | None = None) -> int:
    action = Action(actor, "discard", f"dead letters on {rows.db}")
    values = {"state": State.DISCARDED, "line": None, "decided_by": action.actor}
    return _change(rows, action, values, progress)


def group_of(row: FailedEvent) -> Group:
    declared = registry.find_group(row.stream, row.group)
    if declared is None:
        raise Refused(_("Group %(group)s is not declared in this project.") % {"group": row.group})
    return declared


def edit_and_replay(row: FailedEvent, text: str, actor: str, *, out_of_order: bool = False) -> None:
    assert row._state.db is not None
    if not out_of_order and overtaken(key_queue.unchanged([row])).exists():
        raise Refused(_("A later event of this key was applied. Confirm a replay out of order."))
    entry = payloads.edited_entry(row.stream, row.entry(), text)
    delivery = Delivery(group_of(row), entry)
    action = Action(actor, "edit and replay", f"dead letter on {row._state.db}")
    values = _back_in_queue(action.actor, out_of_order=out_of_order) | key_queue.describing_columns(
        delivery
    )
    if values["key"] != row.key:
        values["line"] = values["home_line"] = delivery.queue
    try:
        key_queue.update(
            row,
            Q(state=State.DEAD),
            edited_fields=codec.dump_fields(entry.fields),
            history=key_queue.with_history(row, None, "Edited and replayed", action.actor),
            **values,
        )
    except Superseded:
        raise Refused(_("Someone else has changed this dead letter meanwhile.")) from None
    key_queue.promote(row._state.db, [row.line])
    action.done(1, [row.id])
