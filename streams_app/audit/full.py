"""Audit every retained event of a group, on demand."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from streams_app.audit.ledger import HOLES, ON_ITS_WAY, audit_record, ledgers
from streams_app.audit.order import MOST_EXAMPLES, OrderCheck, OrderReport, count_dedup_rows
from streams_app.audit.repair import repair
from streams_app.broker import Broker
from streams_app.core import clock
from streams_app.core.declarations import Group
from streams_app.db import paging
from streams_app.models import OutboxEvent
from streams_app.outbox.cursor import lost_rows, unsent_rows


@dataclass
class GroupAudit:
    group: Group
    counts: Counter[str] = field(default_factory=Counter)
    examples: list[dict[str, str]] = field(default_factory=list)
    """The first holes."""
    order: OrderReport = field(default_factory=OrderReport)


def _not_yet_sent(alias: str, stream: str) -> int:
    scheduled = OutboxEvent.objects.using(alias).filter(state=OutboxEvent.State.SCHEDULED)
    by_position = (lost_rows(alias, stream), scheduled.filter(stream=stream, partition=0))
    unsent = paging.count(unsent_rows(alias, stream), "id")
    return unsent + sum(paging.count(rows, "position") for rows in by_position)


def audit_group(
    broker: Broker,
    group: Group,
    aliases: Sequence[str],
    *,
    repairs: bool,
    progress: Callable[[int], object],
) -> GroupAudit:
    """`progress` is given the number of events in each page."""
    result, record = GroupAudit(group), audit_record(group)
    audited, dedup_rows = record.get().positions, count_dedup_rows(group)
    with closing(OrderCheck(group)) as order:
        for ledger in ledgers(broker, group, aliases):
            ledger.repeats_expire_through = audited.get(ledger.name, 0)
            for page in ledger.pages(0, ledger.reach(), to_the_end=True):
                result.counts += page.counts
                order.add(ledger.alias, page.processed)
                named = OutboxEvent.objects.using(ledger.alias).order_by("position")
                named = named.filter(id__in=page.holes[: MOST_EXAMPLES - len(result.examples)])
                result.examples += named.values("type", "key", "business_id", "event_id")  # type: ignore[arg-type]
                if repairs and page.holes:
                    repair(ledger, page.holes)
                progress(page.counts.total())
        result.order = order.report(dedup_rows)
    result.counts[ON_ITS_WAY] += sum(_not_yet_sent(a, group.stream.name) for a in aliases)
    record.update(full_at=clock.now(), holes=0 if repairs else result.counts[HOLES])
    return result
