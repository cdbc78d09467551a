from typing import Any

from streams_app.db.connections import close_start_up_connections
from streams_app.management.process import ProcessCommand
from streams_app.runtime.options import WorkerOptions


class Command(ProcessCommand):
    help = "Run the relay and housekeeping alone, for a service that only publishes."

    def run(self, **options: Any) -> None:
        if not options["burst"]:  # That may be part of a program which has more to do.
            close_start_up_connections()
        self.run_here(WorkerOptions(burst=options["burst"]), options)
