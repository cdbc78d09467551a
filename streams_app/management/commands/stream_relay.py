from typing import Any

from streams_app.management.base import ProcessCommand
from streams_app.processes.worker import WorkerOptions


class Command(ProcessCommand):
    help = "Run the relay and housekeeping alone, for a service that only publishes."

    def run(self, **options: Any) -> None:
        self.run_worker(WorkerOptions(burst=options["burst"]), options)
