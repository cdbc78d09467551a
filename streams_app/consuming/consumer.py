"""One thread's loop over one group: claim, read, wait for order, dispatch, acknowledge."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby

from django.db import connections, reset_queries

from streams_app.broker import Broker, GroupReader
from streams_app.conf import get_settings
from streams_app.consuming import chores, lines
from streams_app.consuming.activity import Activity
from streams_app.consuming.applier import Applier
from streams_app.consuming.delivery import Delivery
from streams_app.consuming.dispatcher import Dispatcher
from streams_app.consuming.hand import LONGEST_ROUND, Hand, size_of
from streams_app.consuming.restore import Restorer
from streams_app.consuming.waiting import WaitingRunner
from streams_app.declarations import Group
from streams_app.entries import id_order
from streams_app.errors import BrokerError, GroupMissing
from streams_app.storage import sql

logger = logging.getLogger("streams_app")

POLL_EVERY = 1.0
ROUND_TARGET = 0.1
"""Seconds of work to read at once. More would keep keys from the other workers."""
MOST_PER_READ = 500
BYTES_PER_READ = 8 * 1024 * 1024
STALL_WAITS = (0.002, 0.2)
BURST_PAUSE = 0.02

Instructions = Callable[[Group], tuple[list[int], bool]]
"""The partitions that a group has to serve, and whether it is paused."""


class Consumer:
    def __init__(
        self,
        group: Group,
        name: str,
        activity: Activity,
        instructions: Instructions,
        *,
        burst: bool,
    ) -> None:
        self.group = group
        self.name = name
        self.activity = activity
        self.instructions = instructions
        self.burst = burst
        self.reader = GroupReader(Broker(), group.stream, group.name, name)
        self.hand = Hand(self.reader, activity.stopping)
        applier = Applier(group, activity, name)
        self.dispatcher = Dispatcher(applier)
        self.waiting = WaitingRunner(applier)
        self.restorer = Restorer(self.dispatcher)
        self._least_size = max(handler.batch or 1 for handler in group.handlers)
        self._size = self._least_size
        self._started = self._must_recover = self._feeding_lines = self._reads_ahead = False
        self._stall_wait = 0.0
        self._poll_at = self._due_at = self._claim_at = self._sweep_at = 0.0

    def step(self) -> bool:
        """Do a round of work, or wait for some. Return whether any was done or is still owed."""
        partitions, paused = self.instructions(self.group)
        self.reader.serve(partitions)
        try:
            if not self._started:
                self._start()
            if self._must_recover:
                self._recover()
            if paused:
                self.hand.hand_back(self.hand.deliveries())
                self.activity.stopping.wait(BURST_PAUSE if self.burst else POLL_EVERY / 4)
                return False
            return self._work()
        except GroupMissing:
            self._hand_back_everything()
            if created := self.reader.create_missing():
                logger.info("Created group %s on %s", self.group.name, ", ".join(created))
            return True
        finally:
            self.hand.end_round()

    def _start(self) -> None:
        """What is pending under this name was left by a process that died."""
        self.reader.create_missing()
        self.reader.release_all(started=True)
        self.waiting.expire_own_claims()
        self._started = True

    def interrupted(self) -> None:
        """After an outage nothing in hand can be trusted, and a read may have gone unseen."""
        self._must_recover = True
        with suppress(BrokerError):
            self._hand_back_everything()

    def _hand_back_everything(self) -> None:
        self.hand.drop(self.hand.deliveries())
        self._claim_at = self._due_at = 0.0
        if self._started:
            self.hand.acknowledge()
            self.reader.release_all(started=False)

    def finish(self) -> None:
        """Only what is in hand: a worker that took over this name may hold entries under it too."""
        self.hand.acknowledge()
        self.hand.hand_back(self.hand.deliveries())
        self.reader.broker.close()

    def _recover(self) -> None:
        # Take nothing from Redis until the database answers.
        sql.database_now(self.group.options.using)
        self.waiting.recover()
        self._hand_back_everything()
        self._must_recover = False

    def _work(self) -> bool:
        now = time.monotonic()
        if now >= self._poll_at:
            self._tidy(now)
        size, ran = self._size, 0
        if now >= self._due_at or self.burst:
            self.hand.start_round()
            ran, wait = self.waiting.run_due(ROUND_TARGET * 3)
            self.hand.end_round()
            self._due_at = min(time.monotonic() + wait, self._poll_at)
            if ran and not wait and self._feeding_lines:
                # Drain the lines faster than they fill, or a busy key never leaves the database.
                size = min(size, ran // 2 + 1)
        taken = self._claim(size) if now >= self._claim_at or self.burst else 0
        if not self.hand or (self._stall_wait and not taken and self.hand.has_room()):
            idle = not (self.hand or ran or self.burst or self.activity.stopping.is_set())
            wait = max(min(self._due_at, self._claim_at) - time.monotonic(), 0) if idle else 0
            taken = self.hand.take(Delivery(self.group, e) for e in self.reader.read(size, wait))
        queued = self.dispatcher.queued
        if runnable := self._runnable()[: max(size, taken)]:
            self._dispatch(runnable)
        elif self.hand:
            self._stall(pause=not (taken or ran))
        elif self.burst and not ran:
            self.activity.stopping.wait(BURST_PAUSE)
        if self.dispatcher.queued > queued:
            self._due_at = 0.0
        if runnable:
            self._feeding_lines = self.dispatcher.queued - queued > len(runnable) // 2
        return bool(ran or taken or runnable or self.hand)

    def _tidy(self, now: float) -> None:
        self._poll_at = now + POLL_EVERY
        self.dispatcher.recheck_table()
        alias = self.group.options.using
        # As at the end of a request, for the other databases that handlers may use.
        for connection in connections.all(initialized_only=True):
            if connection.alias != alias:
                connection.close_if_unusable_or_obsolete()
        reset_queries()
        if now >= self._sweep_at:
            self._sweep_at = now + get_settings().claim_after
            lines.promote_stranded(alias, self.group.stream.name, self.group.name)

    def _claim(self, count: int) -> int:
        claimed, more = [], False
        for partition in self.reader.keys:
            found = self.reader.claim(partition, get_settings().claim_after, count)
            more |= len(found) == count
            for entry, deliveries in found:
                delivery = (
                    Delivery(self.group, entry)
                    if entry.fields
                    else self.restorer.pending_entry(entry)
                )
                delivery.redelivered = deliveries > 1
                claimed.append(delivery)
        taken = self.hand.take(claimed)
        self.hand.hand_back_excess()
        self._claim_at = 0.0 if more and taken and self.hand.has_room() else self._poll_at
        return taken if self.hand.has_room() else 0

    def _runnable(self) -> list[Delivery]:
        """Those in hand that are still ours and have no earlier entry for their key elsewhere."""
        held = self.hand.deliveries()
        if not self.group.options.ordered:
            return held
        runnable = []
        for partition, part in groupby(held, key=lambda delivery: delivery.entry.partition):
            deliveries = list(part)
            survey = self.reader.survey(partition, [delivery.entry.id for delivery in deliveries])
            if survey.not_mine:
                self.hand.drop(d for d in deliveries if d.entry.id in survey.not_mine)
                deliveries = [d for d in deliveries if d.entry.id not in survey.not_mine]
            if survey.horizon:
                deliveries = [d for d in deliveries if d.place[1:] < id_order(survey.horizon)]
            if survey.blockers:
                first = {key: id_order(entry_id) for key, entry_id in survey.blockers.items()}
                deliveries = [
                    d
                    for d in deliveries
                    if d.order_key not in first or d.place[1:] < first[d.order_key]
                ]
            if deliveries and self.restorer.close_gap(partition, survey.first_id, deliveries):
                runnable += deliveries
        return runnable

    def _dispatch(self, deliveries: list[Delivery]) -> None:
        self._stall_wait = 0.0
        before = self.hand.settled_count
        self.hand.start_round()
        with self.activity.turn():
            # Waiting out another thread's isolated run may have cost us the entries.
            if not self.hand.restart_round():
                return
            started = time.monotonic()
            overlaps = sql.offers_meanwhile(connections[self.group.options.using])
            with chores.deferred(wanted=overlaps):
                if overlaps and self._reads_ahead and len(deliveries) == len(self.hand):
                    self._read_ahead()
                self.dispatcher.dispatch(deliveries, self.hand)
        elapsed = time.monotonic() - started
        # Only for full batches, and only while two rounds are still a small hand.
        self._reads_ahead = 1 < self._least_size <= len(deliveries) and elapsed < ROUND_TARGET / 2
        self.hand.end_round()
        self.hand.acknowledge()
        if elapsed > LONGEST_ROUND:
            self.hand.hand_back(self.hand.deliveries())
            self._claim_at = 0.0
        sample = deliveries[:: len(deliveries) // 20 + 1]
        by_time = ROUND_TARGET * (self.hand.settled_count - before) / max(elapsed, 1e-6)
        by_bytes = BYTES_PER_READ * len(sample) / (size_of(sample) + 1)
        wanted = max(min(by_time + 0.5, self._size * 4, MOST_PER_READ), self._least_size)
        self._size = max(int(min(wanted, by_bytes)), 1)

    def _read_ahead(self) -> None:
        """Decode the next batch while the database writes this one's receipts."""
        entries = self.reader.read(self._size, 0)
        chores.do_soon(lambda: self.hand.take(Delivery(self.group, e) for e in entries))

    def _stall(self, *, pause: bool) -> None:
        """Everything in hand waits for another worker."""
        shortest, longest = STALL_WAITS
        self._stall_wait = max(self._stall_wait, shortest)
        if pause:
            self.activity.stopping.wait(self._stall_wait)
            self._stall_wait = min(self._stall_wait * 1.5, longest)
            self._claim_at = 0.0  # What it waits for may have been handed back.
