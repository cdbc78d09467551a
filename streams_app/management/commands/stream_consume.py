from typing import Any

from django.core.management.base import CommandParser

from streams_app.errors import Refused
from streams_app.management import arguments
from streams_app.management.base import ProcessCommand
from streams_app.processes.preflight import choose_groups
from streams_app.processes.worker import WorkerOptions


class Command(ProcessCommand):
    help = "Run handlers. With no options: every group, the relay and housekeeping."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("--stream", action="append", default=[], help="Only this stream. May be repeated.")
        add("--group", action="append", default=[], help="Only this group. May be repeated.")
        add("--name", type=arguments.worker_name, help="Default: host and lowest free number.")
        add("--threads", type=arguments.whole_number(1, 256), default=1, help="For each group.")
        add("--no-relay", action="store_true", help="Leave out the relay and housekeeping.")
        add("--reload", action="store_true", help="Restart when code changes. For development.")
        super().add_arguments(parser)

    def run(self, **options: Any) -> None:
        if options["reload"] and options["burst"]:
            raise Refused("--reload runs until it is stopped, so it cannot go with --burst.")
        settings = WorkerOptions(
            groups=choose_groups(options["stream"], options["group"]),
            name=options["name"],
            threads=options["threads"],
            relay=not options["no_relay"],
            burst=options["burst"],
        )
        self.run_worker(settings, options)
