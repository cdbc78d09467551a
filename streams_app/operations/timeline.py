"""What happened to a business ID or key: committed, sent, and each group's outcome."""

from dataclasses import dataclass, field
from datetime import datetime

from django.utils.translation import gettext as _

from streams_app.broker import Broker, KeyState, StreamKey
from streams_app.consumer import dedup
from streams_app.consumer.outboxes import delivery_of
from streams_app.consumer.planner import start_of
from streams_app.core.declarations import matches, registry
from streams_app.core.entries import to_position
from streams_app.db import catalog, identity
from streams_app.db.aliases import outbox_aliases
from streams_app.errors import BrokerError
from streams_app.models import FailedEvent, GroupRecord, OutboxEvent, ProcessedEvent
from streams_app.operations.dead_letters import about

MOST_EVENTS = 100
_MOST_OUTCOMES = 2000


@dataclass(frozen=True)
class Outcome:
    kind: str
    text: str
    time: datetime | None = None
    failed: FailedEvent | None = None


@dataclass
class Story:
    stream: str
    type: str
    business_id: str
    time: datetime
    # None for an event that another service published, or whose row has been pruned.
    outbox: OutboxEvent | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    unsubscribed: list[str] = field(default_factory=list)


class Timeline:
    def __init__(self, broker: Broker, term: str) -> None:
        self.redis_error = ""
        self._broker = broker
        self._states: dict[tuple[str, int], KeyState] = {}
        self._applied: set[tuple[int, int]] = set()
        self._stories: dict[tuple[str, str], Story] = {}
        aliases = outbox_aliases()
        for alias in aliases:
            rows = OutboxEvent.objects.using(alias).filter(about(term)).order_by("-id")
            for row in rows[: MOST_EVENTS + 1]:
                story = Story(row.stream, row.type, row.business_id, row.created_at, row)
                self._stories[row.stream, row.event_id] = story
        for alias in aliases:
            self._add_outcomes(alias, term)
        stories = sorted(
            self._stories.values(), key=lambda s: (s.time, s.outbox.id if s.outbox else 0)
        )
        self.stories, self.cut = stories[-MOST_EVENTS:], len(stories) > MOST_EVENTS
        groups = list(catalog.group_records())
        for story in self.stories:
            for record in groups:
                if (
                    story.outbox
                    and record.stream == story.stream
                    and record.name not in story.outcomes
                ):
                    if record.registered_at and not matches(story.type, record.subscriptions):
                        story.unsubscribed.append(registry.shown_name(story.stream, record.name))
                    else:
                        story.outcomes[record.name] = self._infer(story.outbox, record)
            named = {registry.shown_name(story.stream, n): o for n, o in story.outcomes.items()}
            story.outcomes = dict(sorted(named.items()))

    def _story(self, row: ProcessedEvent | FailedEvent, time: datetime) -> Story:
        new = Story(row.stream, row.type, row.business_id, time)
        story = self._stories.setdefault((row.stream, row.event_id or f"row {row.id}"), new)
        if story.outbox is None:
            story.time = min(story.time, time)
        return story

    def _add_outcomes(self, alias: str, term: str) -> None:
        found = [story.outbox for story in self._stories.values() if story.outbox]
        processed = ProcessedEvent.objects.using(alias).order_by("-id")
        direct = list(processed.filter(about(term))[:_MOST_OUTCOMES])
        # A dedup row under `once_per` carries that value in place of the business ID.
        related = processed.filter(key_hash__in={row.key_hash for row in found})[:_MOST_OUTCOMES]
        others = list(related)
        self._applied |= {(row.business_hash, row.scope_hash) for row in [*direct, *others]}
        for row in [*direct, *(r for r in others if (r.stream, r.event_id) in self._stories)]:
            text = (
                _("processed")
                if row.attempt == 1
                else _("processed on attempt %(n)d") % {"n": row.attempt}
            )
            outcome = Outcome("processed", text, row.processed_at)
            if not row.attempt:
                outcome = Outcome("skipped", _("debounced by a later event"), row.processed_at)
            self._story(row, row.processed_at).outcomes[row.group] = outcome
        failed = FailedEvent.objects.using(alias).filter(about(term)).order_by("-id")
        for stored in failed.defer("fields", "edited_fields", "traceback")[:_MOST_OUTCOMES]:
            text = stored.get_state_display()
            if stored.state in (FailedEvent.State.RESOLVED, FailedEvent.State.DISCARDED):
                text = _("%(what)s by %(who)s") % {"what": text, "who": stored.decided_by}
            elif stored.error:
                text = f"{text}: {stored.error.splitlines()[0]}"
            outcome = Outcome(stored.state, text, stored.updated_at, stored)
            self._story(stored, stored.created_at).outcomes[stored.group] = outcome

    def _infer(self, row: OutboxEvent, record: GroupRecord) -> Outcome:
        """Duplicates and skipped events leave no row of their own."""
        group = registry.find_group(record.stream, record.name)
        if row.state != OutboxEvent.State.SENT:
            return Outcome("skipped", _("not sent"))
        if group:
            token = identity.token_of(str(row._state.db))
            delivery = delivery_of(group, row, row.partition, row.first_position or 0, token)
            if (start := start_of(record)) and start.is_after(delivery):
                return Outcome("skipped", _("older than the group"))
            dedup.prepare([delivery])
            if delivery.dedup_row and delivery.dedup_row[:2] in self._applied:
                return Outcome("duplicate", _("skipped as a duplicate"))
        state = self._key_state(row)
        if state is None:
            return Outcome("waiting", _("unknown while Redis is down"))
        at = state.groups.get(record.name)
        if at is None or row.position > to_position(at.last_delivered):
            return Outcome("waiting", _("not read yet"))
        key = StreamKey(self._broker, row.stream, row.partition)
        if row.position > at.acknowledged:
            for info in key.pending(record.name, row.entry_id or "-", 1):
                if info.entry.id == row.entry_id:
                    return Outcome("waiting", _("pending with %(who)s") % {"who": info.consumer})
        return Outcome("skipped", _("acknowledged"))

    def _key_state(self, row: OutboxEvent) -> KeyState | None:
        place = (row.stream, row.partition)
        if place not in self._states and not self.redis_error:
            try:
                self._states[place] = StreamKey(self._broker, *place).inspect()
            except BrokerError as error:
                self.redis_error = str(error)
        return self._states.get(place)
