from typing import Any

from django.core.management.base import CommandParser

from streams_app.broker import Broker
from streams_app.errors import Refused
from streams_app.management import arguments
from streams_app.management.base import StreamsCommand
from streams_app.operations import groups
from streams_app.operations.erase import Eraser

_MOST_LISTED = 50


class Command(StreamsCommand):
    help = "Remove every payload of one key from the app's tables and from Redis."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("--key", required=True, type=arguments.some_text, help="The events' ordering key.")
        add("--stream", action="append", default=[], help="Default: all. May be repeated.")
        add("--tenant", help="The events' `tenant` header, or '' for those without one.")
        add("--dry-run", action="store_true", help="Say what would happen.")
        add("--force", action="store_true", help="Also what a group has yet to apply.")

    def run(self, **options: Any) -> None:
        with Broker() as broker:
            for stream in options["stream"]:
                groups.stream_keys(broker, stream)
            eraser = Eraser(broker, options["key"], options["stream"], options["tenant"] or "")
            if options["tenant"] is None and (tenants := eraser.other_tenants()):
                named = ", ".join(map(repr, tenants))
                raise Refused(f"Tenants have this key ({named}). Choose one with --tenant.")
            dry_run, force = options["dry_run"], options["force"]
            found = eraser.find() if dry_run else eraser.erase(self.actor, force=force)
            lingering = [] if dry_run or (found.unapplied and not force) else eraser.purge()
        if unapplied := list(found.unapplied.values()):
            self.table(("NOT APPLIED BY", "TYPE", "EVENT ID", "STATE"), unapplied[:_MOST_LISTED])
            self.stdout.write(f"{len(unapplied):,} in all.")
            if not force and not dry_run:
                raise Refused("Nothing was erased. Wait for these, or give them up with --force.")
        if found.counts:
            self.table(
                ("WOULD ERASE" if dry_run else "ERASED", "IN"),
                [(n, at) for at, n in found.counts.items()],
            )
        else:
            self.stdout.write("Nothing is stored under this key. It must match exactly, case too.")
        if lingering:
            self.stdout.write(
                f"The bytes have not left Redis's memory yet, in {', '.join(lingering)}: a group "
                "still needs entries that share their place there. Housekeeping frees them as "
                "soon as none does. Run this again to see whether it has."
            )
