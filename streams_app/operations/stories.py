"""Find the events of a business ID, key or correlation ID, and what links them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet

from streams_app.core import clock
from streams_app.core.chunks import in_chunks
from streams_app.core.hashing import hash64
from streams_app.core.message import NO_CONTEXT, Context
from streams_app.db.aliases import outbox_aliases
from streams_app.models import CompactedEvent, OutboxEvent, ProcessedEvent, StoredEvent
from streams_app.models.inbox import COMPACTED_FIELDS
from streams_app.operations.reasons import Reason
from streams_app.operations.selection import with_id_or_type

MOST_EVENTS, MOST_IN_TROUBLE = 100, 20
_MOST_ROWS, _MOST_IN_CHAIN = 2000, 20_000
_LARGE = ("fields", "edited_fields", "traceback")


@dataclass(frozen=True)
class Outcome:
    kind: str
    text: str
    time: datetime | None = None
    failed: StoredEvent | None = None
    reason: Reason | None = None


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


class Place(NamedTuple):
    """In a timeline. Events that were published together have one time."""

    instant: int
    row_id: int


def _place(story: Story) -> Place:
    return Place(clock.to_instant(story.time), story.outbox.id if story.outbox else 0)


def add_keys(rows: Iterable[Any]) -> None:
    """Dedup rows have only their key's hash. Give those with no other name the outbox's key."""
    unnamed = [row for row in rows if row.business_id == row.event_id]
    named = Q(
        key_hash__in={r.key_hash for r in unnamed}, event_id__in=[r.event_id for r in unnamed]
    )
    for alias in outbox_aliases() if unnamed else ():
        keys = dict(OutboxEvent.objects.using(alias).filter(named).values_list("event_id", "key"))
        for row in unnamed:
            row.key = keys.get(row.event_id) or getattr(row, "key", "")


class Stories:
    """One page of them. Every query here is limited, and all but the last resort go by a hash."""

    def __init__(
        self,
        aliases: Sequence[str],
        terms: set[str],
        before: Place | None = None,
        size: int = MOST_EVENTS,
    ) -> None:
        self.aliases = aliases
        self.terms = terms
        self.before = before
        self.size = size
        self._found: dict[tuple[str, str, str], Story] = {}
        hashes = set(map(hash64, terms))
        self._named = Q(business_hash__in=hashes) | Q(key_hash__in=hashes)
        self._chain = Q(correlation_hash__in=hashes)
        self._add_page(self._named, self._chain)
        for story in list(self._found.values()):
            if story.context.causation_id in self.terms:  # A chain's first event has no mark.
                for cause in self._causes([story])[:1]:
                    self.add(cause)
                break

    def _add_page(self, named: Q, *more: Q) -> None:
        earlier = Q()
        if before := self.before:
            earlier = Q(created_at__lt=before.instant) | Q(
                created_at=before.instant, id__lt=before.row_id
            )
        for condition in (named, *more):
            self._add_published(self._outbox(condition & earlier, self.size + 1))
        self._add_records(named, before and before.instant)

    def add_compacted(self) -> None:
        """They have only the hash of their business ID, which is then one of the terms."""
        terms = {hash64(term): term for term in self.terms}
        for alias in self.aliases:
            rows = CompactedEvent.objects.using(alias).filter(business_hash__in=terms)
            for values in rows.values(*COMPACTED_FIELDS)[:_MOST_ROWS]:
                row = ProcessedEvent(**values, business_id=terms[values["business_hash"]])
                row.id = hash64(f"{row.type} {row.business_id}")  # The same for all groups.
                self._story_of(row, row.processed_at).processed[row.group] = row

    def add_by_id_or_type(self, term: str) -> None:
        """Only if nothing has that name."""
        for model in () if self._found else (OutboxEvent, ProcessedEvent, StoredEvent):
            for rows in map(model._base_manager.using, self.aliases):
                if self.before:
                    time = "processed_at" if model is ProcessedEvent else "created_at"
                    rows = rows.filter(**{f"{time}__lte": self.before.instant})
                found = rows.filter(with_id_or_type(rows, term)).order_by("-id")
                if names := list(found.values_list("key_hash", "event_id")[: self.size * 5]):
                    self._named = Q(
                        key_hash__in={n[0] for n in names}, event_id__in={n[1] for n in names}
                    )
                    self._add_page(self._named)
            if self._found:
                return

    def in_trouble(self) -> list[Story]:
        """Of all pages: the first dead letters, and then events that have failed."""
        each = (OutboxEvent.objects.using(alias).filter(self._chain) for alias in self.aliases)
        chained = [
            r
            for rows in each
            for r in rows.values_list("business_hash", "event_id")[:_MOST_IN_CHAIN]
        ]
        conditions = [self._named] + [
            Q(business_hash__in={row[0] for row in some}, event_id__in=[row[1] for row in some])
            for some in in_chunks(chained)
        ]
        is_bad = Q(state=StoredEvent.State.DEAD) | Q(~Q(cause=""), state=StoredEvent.State.WAITING)
        found = [
            r for c in conditions for r in self._rows(StoredEvent, c & is_bad, _MOST_ROWS, *_LARGE)
        ]
        rows = sorted(found, key=lambda row: (row.state != row.State.DEAD, row.id))[
            :MOST_IN_TROUBLE
        ]
        self._add_records(
            Q(key_hash__in={r.key_hash for r in rows}, event_id__in=[r.event_id for r in rows])
        )
        return self._complete(list(dict.fromkeys(self._found[_name(row)] for row in rows)))

    def add(self, story: Story) -> Story:
        """Return the one that is kept, which may have been found before."""
        tenant = story.context.headers.get("tenant", "")
        return self._found.setdefault((story.stream, story.event_id, tenant), story)

    def newest(self) -> tuple[list[Story], Place | None]:
        """Oldest first, and where the page of earlier ones begins, if there are any."""
        found = sorted(self._found.values(), key=_place)
        found = [story for story in found if not self.before or _place(story) < self.before]
        shown = self._complete(found[-self.size :])
        return shown, _place(shown[0]) if len(found) > self.size else None

    def _complete(self, stories: list[Story]) -> list[Story]:
        """With their records and links."""
        keys = {hash64(story.key) for story in stories if story.outbox or story.place}
        self._add_records(Q(key_hash__in=keys, event_id__in=[s.event_id for s in stories]))
        self._link(stories)
        self._load_payloads([r for story in stories for r in story.stored.values() if r.error])
        return stories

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

    def _add_records(self, condition: Q, until: int | None = None) -> None:
        times = [Q(processed_at__lte=until), Q(created_at__lte=until)] if until else [Q(), Q()]
        processed = self._rows(ProcessedEvent, condition & times[0], _MOST_ROWS)
        stored = self._rows(StoredEvent, condition & times[1], _MOST_ROWS, *_LARGE)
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
            story.effects = []
            story.cause = (
                causes.get(story.context.causation_id) if story.context.causation_id else None
            )
        chains = Q(correlation_hash__in={hash64(story.correlation_id) for story in shown})
        for effect in map(Story.of_row, reversed(self._outbox(chains))):
            if effect.context.causation_id in by_id:
                by_id[effect.context.causation_id].effects.append(effect)


def _name(row: ProcessedEvent | StoredEvent) -> tuple[str, str, str]:
    return row.stream, row.event_id or f"row {row.id}", row.tenant or ""
