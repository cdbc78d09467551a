from typing import Any

from django.core.management.base import CommandParser

from streams_app.broker import Broker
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
        add("--dry-run", action="store_true", help="Say what would happen.")

    def run(self, **options: Any) -> None:
        group = groups.declared_group(
            *arguments.required_group(options["stream"], options["group"])
        )
        if options["until"] and options["until"] < options["since"]:
            raise Refused("--until is earlier than --since.")
        with Broker() as broker:
            counts = replay_range(
                broker,
                group,
                options["since"],
                options["until"],
                self.actor,
                reapply=options["reapply"],
                dry_run=options["dry_run"],
                progress=self.progress(),
            )
        self.stdout.write(
            f"{'Would queue' if options['dry_run'] else 'Queued'} {counts.queued:,} for {group}; "
            f"skipped {counts.already_handled:,} already handled "
            f"and {counts.not_subscribed:,} not subscribed."
        )
