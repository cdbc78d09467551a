from typing import Any

from django.core.management.base import CommandParser

from streams_app.broker import Broker
from streams_app.core.text import printable
from streams_app.management import arguments
from streams_app.management.base import StreamsCommand
from streams_app.operations import groups


class Command(StreamsCommand):
    help = "Pause or resume a group, probe its open breakers, or retire it for good."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("action", choices=["pause", "resume", "probe", "retire"])
        parser.add_argument("stream")
        parser.add_argument("group", nargs="?")
        parser.add_argument("--force", action="store_true", help="Retire despite a backlog.")

    def run(self, **options: Any) -> None:
        action = options["action"]
        stream, name = arguments.required_group(options["stream"], options["group"])
        if action == "retire":
            with Broker() as broker:
                groups.retire(broker, stream, name, self.actor, force=options["force"])
        elif action == "probe":
            groups.probe(stream, name, self.actor)
            self.stdout.write(printable(f"A worker will probe {stream}/{name} within a second."))
            return
        else:
            groups.set_paused(stream, name, self.actor, paused=action == "pause")
        self.stdout.write(printable(f"{action.capitalize()}d {stream}/{name}."))
