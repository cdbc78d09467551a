"""Move old dedup rows that must stay to a table that has none of their IDs as text."""

from datetime import datetime
from typing import Any

from django.db import connections
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import QuerySet

from streams_app.db.transactions import guarded_transaction
from streams_app.models import CompactedEvent
from streams_app.models.inbox import COMPACTED_FIELDS
from streams_app.runtime.leader.batches import raw_delete

_MIGRATION = {"app": "streams_app", "name": "0004_stored_events"}


def may_be_compacted(rows: "QuerySet[Any]") -> "QuerySet[Any]":
    """What an earlier release has stored stays whole."""
    recorder = MigrationRecorder(connections[rows.db])
    since: datetime | None = None
    if rows.values_list("id")[:1] and recorder.has_table():
        since = recorder.migration_qs.filter(**_MIGRATION).values_list("applied", flat=True).first()
    return rows.filter(processed_at__gte=since.astimezone()) if since else rows.none()


def compact(rows: "QuerySet[Any]") -> None:
    compacted = [CompactedEvent(**values) for values in rows.values(*COMPACTED_FIELDS)]
    with guarded_transaction(rows.db):
        CompactedEvent.objects.using(rows.db).bulk_create(compacted, ignore_conflicts=True)
        raw_delete(rows)
