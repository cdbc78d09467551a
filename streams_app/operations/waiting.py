"""Hurry or cancel retrying and scheduled events."""

from typing import Any

from streams_app.consumer import dedup, key_queue
from streams_app.consumer.completer import Completer
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.failure import Failure
from streams_app.consumer.outcome import Kind, dead
from streams_app.consumer.source import Source
from streams_app.consumer.user_code import Caller
from streams_app.db.clock import DatabaseNow
from streams_app.errors import MovedByOperator
from streams_app.models import FailedEvent, OutboxEvent
from streams_app.operations.actions import Action
from streams_app.operations.dead_letters import Rows, group_of, id_chunks
from streams_app.outbox import write


def _unclaimed(alias: str, ids: list[int]) -> Rows:
    return key_queue.waiting(alias, ids).filter(run=FailedEvent.Run.NONE)


def retry_now(rows: Rows, actor: str) -> int:
    """An event that waits behind another of its key, or at the gate, keeps its place."""
    action = Action(actor, "run now", f"retrying events on {rows.db}")
    for ids in id_chunks(rows):
        gated = [FailedEvent.Wait.RATE, FailedEvent.Wait.BREAKER, FailedEvent.Wait.DEBOUNCE]
        due_later = _unclaimed(rows.db, ids).exclude(due_at=None).exclude(waits_for__in=gated)
        action.done(due_later.update(due_at=DatabaseNow()), ids)
    return action.count


def make_dead_letter(delivery: Delivery, actor: str) -> bool:
    """False if a worker has stored, claimed or applied the event meanwhile."""
    row = delivery.row
    delivery.attempt = row.attempts if row else 0
    failure = Failure.of(MovedByOperator(f"Moved here by {actor}."), delivery)
    earlier: dict[str, Any] = {"traceback": row.traceback} if row else {}
    dedup.prepare([delivery])
    completer = Completer(Caller(delivery.group.options.using), actor)
    return completer.complete(dead(delivery, failure, **earlier), Source()).kind is Kind.DEAD


def cancel_retries(rows: Rows, actor: str) -> int:
    """They become dead letters, so that nothing is dropped unseen."""
    action = Action(actor, "cancel", f"retrying events on {rows.db}")
    for ids in id_chunks(rows):
        moved = []
        for row in _unclaimed(rows.db, ids).order_by("id"):
            if make_dead_letter(Delivery.from_row(group_of(row), row), action.actor):
                moved.append(row.id)
            key_queue.promote(rows.db, [row.line])
        action.done(len(moved), moved)
    return action.count


def send_scheduled_now(rows: Rows, actor: str) -> int:
    action = Action(actor, "run now", f"scheduled events on {rows.db}")
    scheduled = OutboxEvent.objects.using(rows.db).filter(state=OutboxEvent.State.SCHEDULED)
    for ids in id_chunks(rows):
        later = scheduled.filter(id__in=ids, position__gt=DatabaseNow())
        action.done(later.update(position=DatabaseNow(), time=DatabaseNow()), ids)
    return action.count


def cancel_scheduled(rows: Rows, actor: str) -> int:
    action = Action(actor, "cancel", f"scheduled events on {rows.db}")
    for ids in id_chunks(rows):
        cancelled = write.withdraw(OutboxEvent.objects.using(rows.db).filter(id__in=ids))
        action.done(len(cancelled), cancelled)
    return action.count
