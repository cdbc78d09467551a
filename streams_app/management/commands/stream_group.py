from typing import Any

from django.core.management.base import CommandParser

from streams_app.broker import Broker
from streams_app.core.declarations import Group, registry
from streams_app.core.text import printable
from streams_app.errors import Refused
from streams_app.management import arguments
from streams_app.management.base import StreamsCommand
from streams_app.operations import groups


class Command(StreamsCommand):
    help = "Pause, resume, adopt or retire a group, or probe its open breakers."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("action", choices=["pause", "resume", "probe", "adopt", "retire"])
        parser.add_argument("stream", nargs="?")
        parser.add_argument("group", nargs="?")
        parser.add_argument("--force", action="store_true", help="Retire despite a backlog.")
        parser.add_argument("--all", action="store_true", help="Adopt every declared group.")

    def run(self, **options: Any) -> None:
        action = options["action"]
        if options["all"]:
            if action != "adopt" or options["stream"]:
                raise Refused("--all goes only with `adopt`, in place of a stream and a group.")
            self._adopt(registry.groups())
            return
        stream, name = arguments.required_group(options["stream"], options["group"])
        if action == "adopt":
            self._adopt([groups.declared_group(stream, name)])
            return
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

    def _adopt(self, chosen: list[Group]) -> None:
        with Broker() as broker:
            for group in chosen:
                groups.adopt(broker, group, self.actor)
                self.stdout.write(printable(f"Adopted {group}."))
