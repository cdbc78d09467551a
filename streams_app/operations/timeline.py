"""What happened to some events: committed, sent, and each group's outcome."""

from itertools import islice

from django.utils.translation import gettext as _

from streams_app.broker import Broker, KeyState, StreamKey
from streams_app.consumer.delivery import Delivery
from streams_app.consumer.outboxes import delivery_of
from streams_app.consumer.stored import owed
from streams_app.consumer.subscription import Subscription
from streams_app.core import clock
from streams_app.core.declarations import Group, matches, registry
from streams_app.core.entries import Entry, to_entry_id, to_position
from streams_app.db import catalog, identity
from streams_app.db.aliases import outbox_aliases
from streams_app.errors import BrokerError
from streams_app.models import GroupRecord, OutboxEvent, ProcessedEvent, StoredEvent
from streams_app.operations import payloads, tail
from streams_app.operations.status import all_streams
from streams_app.operations.stories import Outcome, Stories, Story

MOST_SEARCHED = 5000
"""Entries that wait in Redis, which has no index."""
State = StoredEvent.State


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
    return Outcome("processed", text, processed.processed_at, stored)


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
    def __init__(self, broker: Broker, term: str) -> None:
        self.redis_error = ""
        self.searched_all_waiting = True
        self._broker = broker
        self._states: dict[tuple[str, int], KeyState] = {}
        self._entries: dict[Story, Entry] = {}
        found = Stories(outbox_aliases(), term)
        self._add_waiting_entries(found)
        self.stories, self.cut = found.newest()
        records = list(catalog.group_records())
        for story in self.stories:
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

    def _add_waiting_entries(self, found: Stories) -> None:
        """Another producer's event is in no table until a group has an outcome for it."""
        room = MOST_SEARCHED
        for stream, partitions in all_streams().items():
            names = [group.stored_name for group in registry.groups_of(stream)]
            for partition in partitions if names else ():
                if not (state := self._state(stream, partition)) or not state.length:
                    continue
                done = min(state.groups[n].acknowledged if n in state.groups else 0 for n in names)
                key = StreamKey(self._broker, stream, partition)
                try:
                    for entry in islice(tail.between([key], f"({to_entry_id(done)}", "+"), room):
                        room -= 1
                        self._add_if_about(found, stream, entry)
                except BrokerError as error:
                    self.redis_error = str(error)
        self.searched_all_waiting = room > 0

    def _add_if_about(self, found: Stories, stream: str, entry: Entry) -> None:
        message = payloads.read(stream, entry)
        if message and found.terms & {*message[2:4], message.context.correlation_id or message.id}:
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
        named = {registry.shown_name(story.stream, n): o for n, o in outcomes.items() if o}
        story.outcomes = dict(sorted(named.items()))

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
