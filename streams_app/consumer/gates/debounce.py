"""Of a burst of events for one key, run only the last. The burst waits in the key queue."""

import json
from collections.abc import Sequence

from django.db import connections

from streams_app.consumer import dedup
from streams_app.consumer.delivery import Delivery, Run
from streams_app.consumer.outcome import Kind, Outcome, already_applied
from streams_app.consumer.plan import Plan, may_be_debounced
from streams_app.consumer.stored import queues
from streams_app.core import clock
from streams_app.core.jsontext import encode_json
from streams_app.core.message import MAX_DATA
from streams_app.db import inbox
from streams_app.db.clock import session_now
from streams_app.db.transactions import OWN_TIMEOUT, guarded_transaction
from streams_app.errors import Superseded

LONGEST_WAIT_IN_PERIODS = 10


def collapse(burst: Run) -> Plan:
    """Record all but the last as handled, and give the last their `previous` values."""
    applied, facts = dedup.find(burst), dict[object, Delivery]()
    repeats, fresh, previous = Run(), Run(), ""
    for delivery in burst:
        row = dedup.row_of(delivery)
        twin, on_record = facts.get(row[:2]), applied.get(delivery)
        if twin or on_record:
            earlier = on_record or dedup.Applied.of(twin or delivery)
            # A conflict ends the burst, and so does a repeat of the event that has yet to run.
            if not earlier.is_repeated_by(delivery) or (fresh and twin is fresh[-1]):
                break
            repeats.append(delivery)
            continue
        assert delivery.message is not None
        merged = _merge(previous, delivery.message.previous)
        if fresh and len(merged) + len(delivery.message.data) > MAX_DATA:
            break
        previous, facts[row[:2]] = merged, delivery
        fresh.append(delivery)
    skipped, rest = fresh[:-1], burst[len(repeats) + len(fresh) :]
    if skipped:
        _hand_over(skipped, fresh[-1], previous)
    outcomes = [Outcome(Kind.SKIPPED, skipped, "is debounced"), already_applied(repeats)]
    runs = [[delivery] for delivery in [*fresh[-1:], *rest]]
    return Plan([outcome for outcome in outcomes if outcome.deliveries], runs)


def _merge(earlier: str, later: str) -> str:
    """Each field's value from before the whole burst."""
    if not earlier or not later:
        return earlier or later
    first, second = json.loads(earlier), json.loads(later)
    both = isinstance(first, dict) and isinstance(second, dict)
    return encode_json(second | first) if both else earlier


def _hand_over(skipped: Sequence[Delivery], last: Delivery, previous: str) -> None:
    assert skipped[0].row is not None
    alias, began = last.group.options.using, skipped[0].row.created_at
    for delivery in skipped:
        delivery.dedup_row = dedup.row_of(delivery)._replace(attempt=0)
    last.set_previous(previous)
    with guarded_transaction(alias):
        if not dedup.insert(connections[alias], skipped, OWN_TIMEOUT):
            raise Superseded
        queues.absorb(last, began)


def wait_for_quiet(delivery: Delivery) -> float | None:
    """Seconds that the last event so far has yet to wait, or None to run it now.

    Its row's `updated_at` is when it arrived, and its `created_at` when the burst began.
    """
    row, handler = delivery.row, delivery.handler
    if row is None or handler is None or not handler.debounce or not may_be_debounced(delivery):
        return None
    alias = delivery.group.options.using
    now, period = clock.to_datetime(session_now(alias)), handler.debounce
    at_most = (row.created_at - now).total_seconds() + period * LONGEST_WAIT_IN_PERIODS
    following = inbox.select_next(alias, row)
    if following is None:
        wait = min((row.updated_at - now).total_seconds() + period, at_most)
        return wait if wait > 0 else None
    # It came after this claim, or did not fit into it. The next claim takes both.
    is_alike = (following.type, following.tenant) == (row.type, row.tenant or "")
    continues = is_alike and following.only_waits_its_turn and not following.copy_of
    return 0 if continues and at_most > 0 else None
