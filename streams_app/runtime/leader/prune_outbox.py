"""Delete old outbox rows that will never be sent again."""

from streams_app.conf import get_settings
from streams_app.core.clock import ago
from streams_app.core.entries import position_at
from streams_app.models import OutboxEvent, PartitionCursor
from streams_app.outbox.cursor import sent_rows
from streams_app.runtime.leader.batches import delete


def prune_sent(cursor: PartitionCursor, needed_after: int, deadline: float) -> bool:
    through = min(cursor.acked_through, position_at(ago(get_settings().keep_outbox)), needed_after)
    rows = sent_rows(cursor.alias, cursor.stream, cursor.partition).filter(position__lte=through)
    if rows.values_list("id").first() is None:
        return False
    # First, or a consumer would take a pruned row for one that the database has lost.
    if through > (cursor.pruned_through or 0):
        PartitionCursor.objects.using(cursor.alias).filter(id=cursor.id).update(
            pruned_through=through
        )
    return delete(rows, deadline)


def prune_cancelled(alias: str, stream: str, deadline: float) -> bool:
    withdrawn = (OutboxEvent.State.CANCELLED, OutboxEvent.State.ERASED)
    rows = OutboxEvent.objects.using(alias).filter(state__in=withdrawn, stream=stream)
    return delete(rows.filter(position__lt=ago(get_settings().keep_outbox)), deadline)
