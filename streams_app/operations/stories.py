"""Find the events of a business ID, key or correlation ID, and what links them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.db.models import Q, QuerySet

from streams_app.core.hashing import hash64
from streams_app.core.message import NO_CONTEXT, Context
from streams_app.models import OutboxEvent, ProcessedEvent, StoredEvent
from streams_app.operations.selection import about, spellings

MOST_EVENTS = 100
_MOST_ROWS = 2000


@dataclass(frozen=True)
class Outcome:
    kind: str
    text: str
    time: datetime | None = None
    failed: StoredEvent | None = None


@dataclass(eq=False)
class Story:
    """One event."""

    stream: str
    event_id: str
    type: str
    key: str
    business_id: str
    time: datetime
    context: Context = NO_CONTEXT
    # None for an event that another service published, or whose row has been pruned.
    outbox: OutboxEvent | None = None
    # Its partition and position in Redis, if known.
    place: tuple[int, int] | None = None
    processed: dict[str, ProcessedEvent] = field(default_factory=dict)
    stored: dict[str, StoredEvent] = field(default_factory=dict)
    """Both by the group's stored name."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    unsubscribed: list[str] = field(default_factory=list)
    cause: "Story | None" = None
    effects: "list[Story]" = field(default_factory=list)

    @classmethod
    def of_row(cls, row: OutboxEvent) -> "Story":
        place = (row.partition, row.position) if row.state == row.State.SENT else None
        names = (row.stream, row.event_id, row.type, row.key, row.business_id)
        return cls(*names, row.created_at, row.to_context(), row, place)

    @property
    def correlation_id(self) -> str:
        return self.context.correlation_id or self.event_id


class Stories:
    """Every query here goes by an indexed hash, and is limited."""

    def __init__(self, aliases: Sequence[str], term: str) -> None:
        self.aliases = aliases
        self.terms = spellings(term)
        self._found: dict[tuple[str, str, str], Story] = {}
        chain = Q(correlation_hash__in=[hash64(text) for text in self.terms])
        for condition in (about(term), chain):
            self._add_published(self._outbox(condition, MOST_EVENTS + 1))
        for story in list(self._found.values()):
            if story.context.causation_id in self.terms:  # A chain's first event has no mark.
                for cause in self._causes([story])[:1]:
                    self.add(cause)
                break
        self._add_records(about(term))

    def add(self, story: Story) -> Story:
        """Return the one that is kept, which may have been found before."""
        tenant = story.context.headers.get("tenant", "")
        return self._found.setdefault((story.stream, story.event_id, tenant), story)

    def newest(self) -> tuple[list[Story], bool]:
        """Oldest first, with their records and links, and whether there are more."""
        found = sorted(self._found.values(), key=lambda s: (s.time, s.outbox.id if s.outbox else 0))
        shown = found[-MOST_EVENTS:]
        keys = {hash64(story.key) for story in shown if story.outbox or story.place}
        self._add_records(Q(key_hash__in=keys, event_id__in=[s.event_id for s in shown]))
        self._link(shown)
        self._load_payloads([row for story in shown for row in story.stored.values() if row.error])
        return shown, len(found) > MOST_EVENTS

    def _load_payloads(self, rows: Sequence[StoredEvent]) -> None:
        """An error cannot be masked without the payload that it may quote."""
        for alias in self.aliases:
            by_id = {row.id: row for row in rows if row._state.db == alias}
            found = StoredEvent.objects.using(alias).filter(id__in=by_id)
            for row_id, *texts in found.values_list("id", "fields", "edited_fields"):
                by_id[row_id].fields, by_id[row_id].edited_fields = texts

    def _rows(self, model: Any, condition: Q, limit: int, *deferred: str) -> list[Any]:
        each: Iterable[QuerySet[Any]] = (model.objects.using(alias) for alias in self.aliases)
        newest = (rows.filter(condition).defer(*deferred).order_by("-id") for rows in each)
        return [row for rows in newest for row in rows[:limit]]

    def _outbox(self, condition: Q, limit: int = _MOST_ROWS) -> list[OutboxEvent]:
        return self._rows(OutboxEvent, condition, limit, "data", "previous")

    def _add_published(self, rows: Iterable[OutboxEvent]) -> None:
        for row in rows:
            self.add(Story.of_row(row))

    def _add_records(self, condition: Q) -> None:
        processed = self._rows(ProcessedEvent, condition, _MOST_ROWS)
        large = ("fields", "edited_fields", "traceback")
        stored = self._rows(StoredEvent, condition, _MOST_ROWS, *large)
        # A dedup row under `once_per` has that value in place of the event's business ID.
        if unseen := [row for row in [*processed, *stored] if _name(row) not in self._found]:
            keys, ids = {row.key_hash for row in unseen}, {row.event_id for row in unseen}
            self._add_published(self._outbox(Q(key_hash__in=keys, event_id__in=ids)))
        for row in processed:
            self._story_of(row, row.processed_at).processed[row.group] = row
        for row in stored:
            self._story_of(row, row.created_at).stored[row.group] = row

    def _story_of(self, row: ProcessedEvent | StoredEvent, time: datetime) -> Story:
        new = Story(
            row.stream, row.event_id, row.type, getattr(row, "key", ""), row.business_id, time
        )
        story = self._found.setdefault(_name(row), new)
        if story.outbox is None:
            story.time = min(story.time, time)
        return story

    def _causes(self, stories: Sequence[Story]) -> list[Story]:
        texts = {story.context.causation_hash for story in stories}
        hashes = {int(t) for t in texts if t.removeprefix("-").isdecimal() and len(t) <= 20}
        ids = {story.context.causation_id for story in stories}
        same = Q(business_hash__in={h for h in hashes if abs(h) < 2**63}, event_id__in=ids)
        applied = [
            Story(row.stream, row.event_id, row.type, "", row.business_id, row.processed_at)
            for row in self._rows(ProcessedEvent, same, _MOST_ROWS)
        ]
        return [*map(Story.of_row, self._outbox(same)), *applied]

    def _link(self, shown: Sequence[Story]) -> None:
        by_id = {story.event_id: story for story in shown}
        causes = {story.event_id: story for story in reversed(self._causes(shown))} | by_id
        for story in shown:
            story.cause = (
                causes.get(story.context.causation_id) if story.context.causation_id else None
            )
        chains = Q(correlation_hash__in={hash64(story.correlation_id) for story in shown})
        for effect in map(Story.of_row, reversed(self._outbox(chains))):
            if effect.context.causation_id in by_id:
                by_id[effect.context.causation_id].effects.append(effect)


def _name(row: ProcessedEvent | StoredEvent) -> tuple[str, str, str]:
    return row.stream, row.event_id or f"row {row.id}", row.tenant or ""
