"""What happened to some events: committed, sent, and each group's outcome."""

import re
from dataclasses import replace
from functools import cache
from itertools import islice

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from streams_app.broker import Broker, KeyState, StreamKey
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.outboxes import delivery_of
from streams_app.consumer.stored import owed
from streams_app.consumer.subscription import Subscription
from streams_app.core import clock
from streams_app.core.declarations import Group, matches, registry
from streams_app.core.entries import Entry, to_entry_id, to_position
from streams_app.core.masking import mask
from streams_app.db import catalog, identity
from streams_app.errors import BrokerError
from streams_app.models import GroupRecord, OutboxEvent, ProcessedEvent, StoredEvent
from streams_app.operations import awaited, payloads
from streams_app.operations.reasons import Reason, Reasons
from streams_app.operations.status import all_streams
from streams_app.operations.stories import Outcome, Stories, Story

MOST_SEARCHED = 5000
"""Entries that wait in Redis, which has no index."""
State = StoredEvent.State
_PLAIN = re.compile(r"[\w .@-]*", re.ASCII)
"""Such a text is the same in an entry's bytes, whatever its format."""


def recorded_outcome(
    processed: ProcessedEvent | None, stored: StoredEvent | None
) -> Outcome | None:
    if stored and not (processed and not stored.apply_anyway and stored.state != State.DISCARDED):
        return _of_stored(stored)
    if processed is None:
        return None
    if not processed.attempt:
        return Outcome("skipped", _("debounced by a later event"), processed.processed_at)
    text = _("processed")
    if stored and stored.first_dead_at and stored.decided_by:
        text = _("processed, after a replay by %(who)s") % {"who": stored.decided_by}
    elif processed.attempt > 1:
        text = _("processed on attempt %(n)d") % {"n": processed.attempt}
    error = processed.earlier_error and mask(processed.earlier_error)
    reason = Reason(_("earlier error: %(error)s") % {"error": error}) if error else None
    return Outcome("processed", text, processed.processed_at, stored, reason)


def _of_stored(row: StoredEvent) -> Outcome:
    kind, text, who = row.state, row.get_state_display(), {"who": row.decided_by}
    if row.state == State.RESOLVED and row.apply_anyway:
        kind, text = "processed", _("processed, after a replay by %(who)s") % who
    elif row.state == State.RESOLVED:
        text = _("replayed by %(who)s and settled; it has no dedup row of its own") % who
    elif row.state == State.DISCARDED:
        text = _("discarded by %(who)s") % who
    elif row.state == State.WAITING and row.first_dead_at and not row.attempts:
        text = _("replayed by %(who)s; waiting for a worker") % who
    elif row.error:  # Without a cause, it only says why the event waits.
        text = f"{text}: {payloads.error_line(row)}" if row.cause else payloads.error_line(row)
    return Outcome(kind, text, row.updated_at, row)


class Timeline:
    def __init__(self, broker: Broker, found: Stories, term: str = "") -> None:
        """With a `term` that an operator has typed, it looks further."""
        self.redis_error = ""
        self.searched_all_waiting = True
        self._broker = broker
        self._relays = cache(awaited.by_relay)
        self._states: dict[tuple[str, int], KeyState] = {}
        self._entries: dict[Story, Entry] = {}
        if term:
            self._add_entries(found)
            found.add_compacted()
            found.add_by_id_or_type(term)
        self.stories, self.earlier = found.newest()
        self.in_trouble = found.in_trouble() if self.earlier or found.before else []
        records = list(catalog.group_records())
        shown = dict.fromkeys([*self.stories, *self.in_trouble])
        self._reasons = Reasons([row for story in shown for row in story.stored.values()])
        for story in shown:
            self._judge(story, [record for record in records if record.stream == story.stream])

    def _state(self, stream: str, partition: int) -> KeyState | None:
        if (stream, partition) not in self._states and not self.redis_error:
            try:
                self._states[stream, partition] = StreamKey(
                    self._broker, stream, partition
                ).inspect()
            except BrokerError as error:
                self.redis_error = str(error)
        return self._states.get((stream, partition))

    def _add_entries(self, found: Stories) -> None:
        """Another producer's event is in no table until it is applied, and a duplicate never."""
        room, streams = MOST_SEARCHED, all_streams()
        read = [
            (s, p) for s, partitions in streams.items() if registry.groups_of(s) for p in partitions
        ]
        for stream, partition in read:
            if not (state := self._state(stream, partition)) or not state.length:
                continue
            names = [group.stored_name for group in registry.groups_of(stream)]
            done = to_entry_id(
                min(state.groups[n].acknowledged if n in state.groups else 0 for n in names)
            )
            key = StreamKey(self._broker, stream, partition)
            try:
                waiting = list(islice(key.each(f"({done}"), room))
                passed = key.walk(done, max(MOST_SEARCHED // len(read) // 5, 10), backward=True)
            except BrokerError as error:
                self.redis_error = str(error)
                return
            room -= len(waiting)
            for entry in [*waiting, *passed]:
                self._add_if_about(found, stream, entry)
        self.searched_all_waiting = room > 0

    def _add_if_about(self, found: Stories, stream: str, entry: Entry) -> None:
        is_plain = not registry.options_of(stream).decoder and all(
            map(_PLAIN.fullmatch, found.terms)
        )
        if is_plain and not any(
            term.encode() in b" ".join(entry.fields) + entry.id.encode() for term in found.terms
        ):
            return
        message = payloads.read(stream, entry)
        if message and found.terms & {message.id, *message[2:4], message.context.correlation_id}:
            place = (entry.partition, to_position(entry.id))
            time = clock.to_datetime(message.time)
            story = found.add(Story(stream, *message[:4], time, message.context))
            if story.outbox is None:
                story.place, story.key, self._entries[story] = place, message.key, entry

    def _judge(self, story: Story, records: list[GroupRecord]) -> None:
        outcomes = {
            name: recorded_outcome(story.processed.get(name), story.stored.get(name))
            for name in {*story.processed, *story.stored}
        }
        for record in records if story.outbox or story.place else ():
            if record.name in outcomes:
                continue
            if record.registered_at and not matches(story.type, record.subscriptions):
                story.unsubscribed.append(registry.shown_name(story.stream, record.name))
            else:
                outcomes[record.name] = self._infer(story, record)
        explained = ((n, self._with_reason(story, n, o)) for n, o in outcomes.items() if o)
        named = {registry.shown_name(story.stream, name): outcome for name, outcome in explained}
        story.outcomes = dict(sorted(named.items()))

    def _with_reason(self, story: Story, group: str, outcome: Outcome) -> Outcome:
        row, reason = outcome.failed, outcome.reason
        if outcome.kind == State.WAITING and row:
            reason = self._reasons.of_stored(row)
        elif outcome.kind == State.WAITING and story.place:
            reason = self._reasons.of_group(story.stream, group)
        elif (
            outcome.kind == State.WAITING
            and story.outbox
            and story.outbox.state < OutboxEvent.State.SCHEDULED
        ):
            reason = next(map(Reason, self._relays(story.outbox._state.db)), None)
        elif outcome.kind == State.DEAD and row and (count := self._reasons.held_by(row)):
            text = ngettext(
                "it holds up %(count)s later event", "it holds up %(count)s later events", count
            )
            reason = Reason(text % {"count": f"{count:,}"})
        return replace(outcome, reason=reason)

    def _infer(self, story: Story, record: GroupRecord) -> Outcome:
        """Duplicates and skipped events leave no row of their own."""
        if story.place is None:
            is_owed = story.outbox and story.outbox.state < OutboxEvent.State.SENT
            return (
                Outcome("waiting", _("not sent yet"))
                if is_owed
                else Outcome("skipped", _("never sent"))
            )
        if waiting := self._on_its_way(story, *story.place, record.name):
            return Outcome("waiting", waiting)
        if (group := registry.find_group(record.stream, record.name)) is None:
            return Outcome("skipped", _("acknowledged by another service"))
        delivery = self._delivery(story, group)
        if not Subscription().wants(delivery):
            return Outcome("skipped", _("not for this group"))
        verdict = owed.judge([delivery], owed.subscription_of(group))[delivery]
        if verdict is owed.Verdict.SKIPPED:
            return Outcome("skipped", _("older than the group, or than its handler"))
        if verdict is owed.Verdict.APPLIED:  # While this page was being made.
            return Outcome("processed", _("processed"))
        if verdict is owed.Verdict.DUPLICATE:
            return Outcome("duplicate", _("skipped as a duplicate"))
        return Outcome("skipped", _("acknowledged, with no outcome on record"))

    def _delivery(self, story: Story, group: Group) -> Delivery:
        if (row := story.outbox) is None:
            return Delivery(group, self._entries[story])
        token = identity.token_of(str(row._state.db))
        return delivery_of(group, row, row.partition, row.first_position or 0, token)

    def _on_its_way(self, story: Story, partition: int, position: int, group: str) -> str:
        if (state := self._state(story.stream, partition)) is None:
            return _("not known while Redis is down")
        at, entry_id = state.groups.get(group), to_entry_id(position)
        if at is None or position > to_position(at.last_delivered):
            return _("not read yet")
        key = StreamKey(self._broker, story.stream, partition)
        for info in key.pending(group, entry_id, 1) if position > at.acknowledged else ():
            if info.entry.id == entry_id:
                return _("pending with %(who)s; its outcome is not known yet") % {
                    "who": info.consumer
                }
        return ""
