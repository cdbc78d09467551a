"""Delete old outbox rows that will never be sent again."""

from streams_app.conf import get_settings
from streams_app.core.clock import ago
from streams_app.core.entries import position_at
from streams_app.models import Lane, OutboxEvent
from streams_app.outbox.cursor import sent_rows
from streams_app.runtime.leader.batches import delete_batch


def prune_sent(alias: str, stream: str, partition: int, acknowledged: int | None) -> bool:
    cursor = Lane.objects.using(alias).filter(stream=stream, partition=partition).first()
    if cursor is None:
        return False
    through = min(cursor.mark, position_at(ago(get_settings().keep_outbox)))
    if acknowledged is not None:
        through = min(through, acknowledged)
    return delete_batch(sent_rows(alias, stream, partition).filter(position__lte=through))


def prune_cancelled(alias: str, stream: str) -> bool:
    rows = OutboxEvent.objects.using(alias).filter(state=OutboxEvent.State.CANCELLED, stream=stream)
    return delete_batch(rows.filter(position__lt=ago(get_settings().keep_outbox)))
