"""Whether a dead letter that let go of its key would now be replayed out of order."""

from typing import Any

from django.db.models import CharField, Exists, OuterRef, Q, QuerySet, Value
from django.db.models.functions import Coalesce
from django.db.models.lookups import Exact, IsNull

from streams_app.conf import get_settings
from streams_app.core.declarations import registry
from streams_app.db.clock import DatabaseNow
from streams_app.models import ProcessedEvent, StoredEvent
from streams_app.models.fields import TENANT


def was_overtaken(alias: str) -> Q:
    """The group has applied a later event of its key since it died, or may have."""
    same_key = StoredEvent.objects.using(alias).filter(key_hash=OuterRef("key_hash"))
    # What was applied since may also be an earlier dead letter, replayed in its turn.
    place, row_id, queue = (OuterRef(OuterRef(name)) for name in ("place", "id", "queue"))
    is_ahead = Q(place__lt=place) | Q(place=place, id__lt=row_id)
    earlier = same_key.filter(is_ahead, event_id=OuterRef("event_id"), queue=queue)
    # A dead letter of release 0.2.0 has only its time.
    is_since = Q(id__gt=OuterRef("applied_through")) | Q(
        IsNull(OuterRef("applied_through"), True), processed_at__gt=OuterRef("first_dead_at")
    )
    by_tenant = [name for name, stream in registry.streams.items() if stream.keys_per_tenant]
    same_tenant = Exact(TENANT, Coalesce(OuterRef("tenant"), Value(""), output_field=CharField()))
    later = ProcessedEvent.objects.using(alias).filter(
        is_since,
        ~Exists(earlier),
        ~Q(event_id=OuterRef("event_id")),
        ~Q(stream__in=by_tenant) | Q(same_tenant),
        key_hash=OuterRef("key_hash"),
        stream=OuterRef("stream"),
        group=OuterRef("group"),
    )
    # A conflict that was applied anyway leaves no dedup row of its own.
    is_behind = Q(place__gt=OuterRef("place")) | Q(place=OuterRef("place"), id__gt=OuterRef("id"))
    replayed = same_key.filter(is_behind, state=StoredEvent.State.RESOLVED, queue=OuterRef("queue"))
    outlived_evidence = Q(first_dead_at__lt=DatabaseNow(-get_settings().shortest_memory))
    evidence = Q(Exists(later)) | Q(Exists(replayed)) | outlived_evidence
    unordered = [g for g in registry.groups() if not g.options.ordered]
    return Q(evidence, *(~Q(stream=g.stream.name, group=g.stored_name) for g in unordered))


def overtaken(dead_letters: "QuerySet[Any]") -> "QuerySet[Any]":
    return dead_letters.filter(was_overtaken(dead_letters.db), active_queue=None)
