"""The continuous audit. It follows behind each group, and repairs what the group has missed."""

import time
from collections.abc import Mapping

from django.db.models import F

from streams_app.audit.ledger import Ledger, audit_record, ledgers
from streams_app.audit.repair import repair
from streams_app.broker import Broker, KeyState
from streams_app.conf import get_settings
from streams_app.core import clock
from streams_app.core.declarations import Group
from streams_app.core.entries import position_at, to_position
from streams_app.db import catalog

SHARE_OF_TIME = 0.03
"""While a group has a backlog. Otherwise the audit takes from nobody, and catches up."""
MOST_SAVED = 0.5


class Auditor:
    def __init__(self, broker: Broker, *, burst: bool) -> None:
        """Whoever waits for a burst also waits for its audit, so that always keeps to its share."""
        self.broker = broker
        self.burst = burst
        self.has_repaired = False
        self._seconds, self._counted_at = MOST_SAVED / 5, time.monotonic()

    def _has_time(self) -> bool:
        before, self._counted_at = self._counted_at, time.monotonic()
        self._seconds = min(self._seconds + (self._counted_at - before) * SHARE_OF_TIME, MOST_SAVED)
        return self._seconds > 0

    def follow(
        self, group: Group, states: Mapping[int, KeyState], aliases: list[str], deadline: float
    ) -> tuple[dict[str, int] | None, bool]:
        """Return how far each outbox and partition is audited, and whether to go on at once."""
        current = catalog.group_record(*group.stored_as).filter(subscribed_at__isnull=False)
        if not any(record.subscriptions == group.subscriptions for record in current):
            return None, False  # Another release is the current one.
        record = audit_record(group)
        positions, checked, more = record.get().positions, 0, False
        for ledger in ledgers(self.broker, group, aliases):
            state, after = states.get(ledger.cursor.partition), positions.get(ledger.name, 0)
            if state and after < max(to_position(state.last_id), ledger.cursor.acked_through):
                count, stopped = self._follow(ledger, positions, deadline)
                checked += count
                if more := stopped:
                    break
        if checked:
            record.update(
                positions=positions, checked=F("checked") + checked, checked_at=clock.now()
            )
        return positions, more

    def _follow(
        self, ledger: Ledger, positions: dict[str, int], deadline: float
    ) -> tuple[int, bool]:
        after, checked, began = positions.get(ledger.name, 0), 0, time.monotonic()
        first = ledger.rows.filter(position__gt=after).values_list("position", flat=True).first()
        if first is None:
            return 0, False
        reach = ledger.reach()
        # Pruning waits for the audit, and must not wait for ever.
        is_overdue = first < position_at(clock.ago(get_settings().keep_outbox))
        is_limited = (reach.has_backlog or self.burst) and not is_overdue
        pages = ledger.pages(after, reach, to_the_end=False)
        while (not is_limited or self._has_time()) and (page := next(pages, None)):
            if page.holes:
                repair(ledger, page.holes)
                self.has_repaired = True
            positions[ledger.name], checked = page.through, checked + page.counts.total()
            now = time.monotonic()
            self._seconds, began = self._seconds - (now - began) * is_limited, now
            if now > deadline:
                return checked, True
        return checked, False
