from typing import Any

from streams_app.management.process import ProcessCommand
from streams_app.runtime.options import WorkerOptions


class Command(ProcessCommand):
    help = "Run the relay and housekeeping alone, for a service that only publishes."

    def run(self, **options: Any) -> None:
        self.run_here(WorkerOptions(burst=options["burst"]), options)
