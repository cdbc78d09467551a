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
from streams_app.db import registration
from streams_app.errors import Refused
from streams_app.management import arguments
from streams_app.management.base import StreamsCommand
from streams_app.operations import groups
from streams_app.operations.replay import replay_range


class Command(StreamsCommand):
    help = "Give one group a time range again, from the outbox."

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
        group = groups.declared_group(
            *arguments.required_group(options["stream"], options["group"])
        )
        if options["until"] and options["until"] < options["since"]:
            raise Refused("--until is earlier than --since.")
        if refusal := registration.refusal(group, registration.recall()):
            raise Refused(refusal)
        if not options["dry_run"]:
            registration.record_declarations([group])
        names = ("reapply", "until", "out_of_order", "dry_run")
        request = Request(**{name: options[name] for name in names})
        with Broker() as broker:
            counts = replay_range(
                broker, group, options["since"], request, self.actor, self.progress()
            )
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
        if counts[OVERTAKEN]:
            advice = "Leave out --until" if request.until else ""
            advice += "" if request.reapply else f"{' and pass' if advice else 'Pass'} --reapply"
            advice += " to apply those again too, or pass" if advice else "Pass"
            self.stderr.write(
                f"Left {counts[OVERTAKEN]:,}. Later events of the same key were already applied. "
                f"{advice} --out-of-order to queue them all the same."
            )
