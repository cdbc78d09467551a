import gc
import sys
from contextlib import nullcontext
from dataclasses import replace
from io import StringIO
from typing import Any, NoReturn

from django.core.management.base import CommandParser, OutputWrapper

from streams_app.core import operating_system
from streams_app.core.declarations import MAX_CONCURRENCY
from streams_app.db.connections import close_start_up_connections
from streams_app.errors import Refused
from streams_app.management import arguments
from streams_app.management.process import ProcessCommand
from streams_app.observability import endpoint
from streams_app.runtime import child
from streams_app.runtime.link import Assignment, Link
from streams_app.runtime.options import RESERVED_CONNECTIONS, WorkerOptions
from streams_app.runtime.preflight import choose_groups
from streams_app.runtime.process import command_line
from streams_app.runtime.signals import stop_requests
from streams_app.runtime.supervisor import Supervisor


class Command(ProcessCommand):
    help = "Run handlers. With no options: every group, the relay and housekeeping."
    runs_handlers = True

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
            help="Replace a process that uses more than this.",
        )
        add("--no-relay", action="store_true", help="Leave out the relay and housekeeping.")
        add("--reload", action="store_true", help="Restart when code changes. For development.")
        super().add_arguments(parser)

    def check(self, *args: Any, **kwargs: Any) -> None:
        if operating_system.has_inheritance():  # Its supervisor has shown the warnings.
            self.stderr, shown = OutputWrapper(StringIO()), self.stderr
            try:
                return super().check(*args, **kwargs)
            finally:
                self.stderr = shown
        return super().check(*args, **kwargs)

    def run(self, **options: Any) -> None:
        if operating_system.has_inheritance():
            self._work_for_supervisor()
        groups = choose_groups(options["stream"], options["group"])
        worker = WorkerOptions(
            name=options["name"],
            threads=options["threads"],
            processes=options["processes"],
            connections=options["connections"],
            relay=not options["no_relay"],
            burst=options["burst"],
        )
        if not worker.burst:
            self._supervise(worker, options)
            return
        given = {
            "--reload": options["reload"],
            "--processes": options["processes"] > 1,
            "--max-memory": options["max_memory"],
        }
        for option in filter(given.get, given):
            raise Refused(f"{option} needs worker processes, but --burst runs in this process.")
        self.run_here(replace(worker, groups=groups), options)

    def _supervise(self, worker: WorkerOptions, options: dict[str, Any]) -> None:
        close_start_up_connections()
        with (
            self.process(options["verbosity"]),
            stop_requests() as stop,
            endpoint.listening(options["listen"]) as server,
        ):
            totals = server.metrics.children if server and server.metrics else None
            assignment = Assignment(
                worker=worker,
                streams=options["stream"],
                groups=options["group"],
                verbosity=options["verbosity"],
                max_memory=options["max_memory"],
                reload=options["reload"],
                has_metrics=totals is not None,
            )
            own = Supervisor(command_line(self.name), assignment, totals, stop)
            with server.answering(own.problem, own.gather_metrics) if server else nullcontext():
                code = own.run()
        if code:
            sys.exit(code)

    @property
    def name(self) -> str:
        """A project's subclass may have another."""
        return type(self).__module__.rpartition(".")[2]

    def _work_for_supervisor(self) -> NoReturn:
        link, read_metrics = Link(), None
        close_start_up_connections()
        gc.freeze()  # The project's own objects stay, so no collection need look at them.
        with stop_requests() as stop:
            operating_system.allow_interrupts()
            if (assignment := child.wait_for_assignment(link, stop)) is None:
                child.exit_with(0)
            if assignment.has_metrics:
                from streams_app.observability.metrics import Metrics

                read_metrics = Metrics().read
            with self.process(assignment.verbosity):
                child.Child(link, assignment, stop, read_metrics).run()
