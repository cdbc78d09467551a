from collections import Counter
from datetime import datetime
from typing import Any

from django.core.management.base import CommandParser

from streams_app.broker import Broker
from streams_app.consumer.stored.requeue import (
    AHEAD,
    HANDLED,
    NOT_SUBSCRIBED,
    OVERTAKEN,
    QUEUED,
    Request,
)
from streams_app.core.clock import local_time
from streams_app.core.declarations import Group
from streams_app.db import registration
from streams_app.errors import Refused
from streams_app.management import arguments
from streams_app.management.base import StreamsCommand
from streams_app.operations import groups, parcels
from streams_app.operations.replay import FORGOTTEN, Replay


class Command(StreamsCommand):
    help = "Give one group a time range again: one of this project, or of another service."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("stream")
        add("group", nargs="?")
        add("--since", required=True, type=arguments.start_time, help="Such as 2h, or 2027-01-31.")
        add("--until", type=arguments.end_time, help="Default: now.")
        add("--reapply", action="store_true", help="Apply even what was already processed.")
        add(
            "--out-of-order",
            action="store_true",
            help="Also those that would leave their key on an older event.",
        )
        add("--dry-run", action="store_true", help="Say what would happen.")

    def run(self, **options: Any) -> None:
        names, since = (
            arguments.required_group(options["stream"], options["group"]),
            options["since"],
        )
        if options["until"] and options["until"] < since:
            raise Refused("--until is earlier than --since.")
        flags = ("reapply", "until", "out_of_order", "dry_run")
        request = Request(**{name: options[name] for name in flags})
        with Broker() as broker:
            if group := groups.declared_unless_foreign(broker, *names):
                self._replay(broker, group, since, request)
            else:
                self._send(broker, names, since, request)

    def _send(
        self, broker: Broker, names: tuple[str, str], since: datetime, request: Request
    ) -> None:
        if not any(key.inspect().note_of(names[1]) for key in groups.stream_keys(broker, names[0])):
            raise Refused(
                "Only a group that this library's workers serve can be sent a range. If it is one, "
                "start its worker first."
            )
        key = parcels.key_of(broker, *names)
        if not (count := parcels.send(key, names, since, request, self.actor, self.progress())):
            self.stdout.write("Nothing was sent, since the outbox has no event in that range.")
            return
        self.stdout.write(
            f"{'Would send' if request.dry_run else 'Sent'} {count:,} to {'/'.join(names)}, which "
            "is another service's. Within about a minute, that service queues those that the "
            "group should get, and logs how many."
        )

    def _replay(self, broker: Broker, group: Group, since: datetime, request: Request) -> None:
        if refusal := registration.refusal(group, registration.recall()):
            raise Refused(refusal)
        if not request.dry_run:
            registration.record_declarations([group])
        replay, show = Replay(broker, group, since, request), self.progress()
        for _ in replay.steps(self.actor):
            show(replay.counts[QUEUED])
        self._print_counts(group, request, replay.counts)
        self._print_reach(replay)

    def _print_reach(self, replay: Replay) -> None:
        own, others = replay.oldest_in_outbox(), replay.oldest_in_redis()
        if not replay.counts:
            reach = f"The outbox reaches back to {local_time(own)}." if own else ""
            self.stdout.write(f"No event that is still held lies in that range. {reach}".strip())
        if others or not own:
            reach = f"other producers' events back to {local_time(others)}" if others else ""
            self.stdout.write(
                f"Redis holds {reach or 'no event of another producer'}. For earlier ones, run "
                "this command in the service that published them."
            )

    def _print_counts(self, group: Group, request: Request, counts: Counter[str]) -> None:
        self.stdout.write(
            f"{'Would queue' if request.dry_run else 'Queued'} {counts[QUEUED]:,} for {group}; "
            f"skipped {counts[HANDLED]:,} already handled "
            f"and {counts[NOT_SUBSCRIBED]:,} not subscribed."
        )
        if counts[AHEAD]:
            self.stderr.write(
                f"Left {counts[AHEAD]:,} that the group has not finished reading up to. They come "
                "in their turn. If it had skipped some, run this again once it has caught up."
            )
        if counts[FORGOTTEN] and request.reapply:
            self.stderr.write(
                f"Left {counts[FORGOTTEN]:,} whose keys have compacted dedup rows, which cannot "
                "tell an applied event from its duplicates."
            )
        elif counts[FORGOTTEN]:
            self.stderr.write(
                f"Left {counts[FORGOTTEN]:,} that are older than the group's dedup rows, so they "
                "may have been applied. Pass --reapply to queue them all the same."
            )
        if counts[OVERTAKEN]:
            advice = "Leave out --until" if request.until else ""
            advice += "" if request.reapply else f"{' and pass' if advice else 'Pass'} --reapply"
            advice += " to apply those again too, or pass" if advice else "Pass"
            self.stderr.write(
                f"Left {counts[OVERTAKEN]:,}. Later events of the same key were already applied. "
                f"{advice} --out-of-order to queue them all the same."
            )
