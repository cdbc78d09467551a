import gc
import os
import sys
from typing import Any

from django.core.management.base import CommandParser
from django.utils import autoreload

from streams_app.core.declarations import MAX_CONCURRENCY
from streams_app.errors import Refused
from streams_app.management import arguments
from streams_app.management.process import ProcessCommand
from streams_app.runtime import forking
from streams_app.runtime.child import ChildOptions
from streams_app.runtime.options import RESERVED_CONNECTIONS, WorkerOptions
from streams_app.runtime.preflight import choose_groups
from streams_app.runtime.supervisor import Supervisor


class Command(ProcessCommand):
    help = "Run handlers. With no options: every group, the relay and housekeeping."

    def add_arguments(self, parser: CommandParser) -> None:
        add, number = parser.add_argument, arguments.whole_number
        add("--stream", action="append", default=[], help="Only this stream. May be repeated.")
        add("--group", action="append", default=[], help="Only this group. May be repeated.")
        add("--name", type=arguments.worker_name, help="Default: host and lowest free number.")
        add("--processes", type=number(1, 256), default=1, help="Worker processes. Default: 1.")
        add(
            "--threads",
            type=number(1, MAX_CONCURRENCY),
            default=1,
            help="The concurrency of each group that declares none. Default: 1.",
        )
        add(
            "--connections",
            type=number(RESERVED_CONNECTIONS + 1, 10_000),
            help="To each database, for each process. Default: 10, or --threads + 4 if more.",
        )
        add(
            "--max-memory",
            type=arguments.megabytes,
            metavar="MB",
            help="Replace a process that has used more than this.",
        )
        add("--no-relay", action="store_true", help="Leave out the relay and housekeeping.")
        add("--reload", action="store_true", help="Restart when code changes. For development.")
        super().add_arguments(parser)

    def run(self, **options: Any) -> None:
        worker = WorkerOptions(
            groups=choose_groups(options["stream"], options["group"]),
            name=options["name"],
            threads=options["threads"],
            processes=options["processes"],
            connections=options["connections"],
            relay=not options["no_relay"],
            burst=options["burst"],
        )
        if not options["burst"] and hasattr(os, "fork"):
            self._supervise(worker, options)
            return
        given = {
            "--reload": options["reload"],
            "--processes": options["processes"] > 1,
            "--max-memory": options["max_memory"],
        }
        for option in filter(given.get, given):
            reason = "--burst runs in this process" if worker.burst else "this system has no fork"
            raise Refused(f"{option} needs worker processes, but {reason}.")
        self.run_here(worker, options)

    def _supervise(self, worker: WorkerOptions, options: dict[str, Any]) -> None:
        # The children share start-up's objects for as long as no collector touches them.
        gc.freeze()
        with self.process(options) as (stop, server):
            child = ChildOptions(
                max_memory=options["max_memory"],
                reload=options["reload"],
                read_metrics=server.metrics.read if server and server.metrics else None,
            )
            supervisor = Supervisor(worker, child, server, stop)
            code = supervisor.run()
        if supervisor.code_changed and not stop.received:
            command = list(map(str, autoreload.get_child_arguments()))
            forking.flush_output()
            os.execv(command[0], command)
        if code:
            sys.exit(code)
