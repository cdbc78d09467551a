"""Whether a dead letter that let go of its key would now be replayed out of order."""

from typing import Any

from django.db.models import CharField, Exists, OuterRef, Q, QuerySet, Value
from django.db.models.functions import Coalesce
from django.db.models.lookups import Exact

from streams_app.conf import get_settings
from streams_app.core import clock
from streams_app.core.declarations import registry
from streams_app.models import FailedEvent, ProcessedEvent
from streams_app.models.fields import TENANT


def was_overtaken(alias: str) -> Q:
    """The group has applied a later event of its key since it died, or may have."""
    same_key = FailedEvent.objects.using(alias).filter(key_hash=OuterRef("key_hash"))
    # What was applied since may also be an earlier dead letter, replayed in its turn.
    earlier = same_key.filter(
        event_id=OuterRef("event_id"),
        home_line=OuterRef(OuterRef("home_line")),
        id__lt=OuterRef(OuterRef("id")),
    )
    later = ProcessedEvent.objects.using(alias).filter(
        ~Exists(earlier),
        Exact(TENANT, Coalesce(OuterRef("tenant"), Value(""), output_field=CharField())),
        key_hash=OuterRef("key_hash"),
        stream=OuterRef("stream"),
        group=OuterRef("group"),
        processed_at__gt=OuterRef("first_dead_at"),
    )
    # A conflict that was applied anyway leaves no dedup row of its own.
    replayed = same_key.filter(
        state=FailedEvent.State.RESOLVED,
        home_line=OuterRef("home_line"),
        id__gt=OuterRef("id"),
        updated_at__gt=OuterRef("first_dead_at"),
    )
    outlived_evidence = Q(first_dead_at__lt=clock.ago(get_settings().shortest_memory))
    evidence = Q(Exists(later)) | Q(Exists(replayed)) | outlived_evidence
    unordered = [g for g in registry.groups() if not g.options.ordered]
    return Q(evidence, *(~Q(stream=g.stream.name, group=g.stored_name) for g in unordered))


def overtaken(dead_letters: "QuerySet[Any]") -> "QuerySet[Any]":
    return dead_letters.filter(was_overtaken(dead_letters.db), line=None)
