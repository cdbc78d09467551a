"""What the commands share: short errors, tables and progress."""

import gc
import getpass
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.utils import autoreload, timezone

from streams_app import logs
from streams_app.errors import BrokerError, Refused
from streams_app.management import arguments
from streams_app.observability import endpoint
from streams_app.outages import describe
from streams_app.processes.preflight import require_migrated
from streams_app.processes.worker import Worker, WorkerOptions
from streams_app.storage.databases import DATABASE_ERRORS
from streams_app.text import printable

PROGRESS_EVERY = 1.0


def local_time(moment: datetime) -> str:
    return timezone.localtime(moment).strftime("%Y-%m-%d %H:%M:%S")


class StreamsCommand(BaseCommand):
    def handle(self, *args: Any, **options: Any) -> None:
        try:
            self.prepare()
            self.run(**options)
        except (Refused, BrokerError, ImproperlyConfigured) as error:
            raise CommandError(printable(str(error))) from error
        except DATABASE_ERRORS as error:
            raise CommandError(f"The database failed: {describe(error)}") from error
        except BrokenPipeError:  # As in `| head`. Python would complain again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def prepare(self) -> None:
        require_migrated()

    def run(self, **options: Any) -> None:
        raise NotImplementedError

    @property
    def actor(self) -> str:
        try:
            user = os.environ.get("SUDO_USER") or getpass.getuser()
        except (KeyError, OSError):  # A container's user may have no name.
            user = f"uid {os.getuid()}"
        return f"{user}@{socket.gethostname()} (shell)"

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        def cell(value: object) -> str:
            return (
                "-"
                if value is None
                else f"{value:,}"
                if type(value) is int
                else printable(str(value))
            )

        lines = [list(headings), *([cell(value) for value in row] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            self.stdout.write("  ".join(map(str.ljust, line, widths)).rstrip())

    def progress(self, total: int | None = None) -> Callable[[int], None]:
        shown_at = time.monotonic()

        def show(done: int) -> None:
            nonlocal shown_at
            if time.monotonic() - shown_at >= PROGRESS_EVERY:
                shown_at = time.monotonic()
                self.stderr.write(f"{done:,} of {total:,}…" if total else f"{done:,}…", str)

        return show


class ProcessCommand(StreamsCommand):
    """A command that runs until it is stopped."""

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--burst", action="store_true", help="Do all that is ready, then exit.")
        parser.add_argument(
            "--listen",
            type=arguments.address,
            metavar="[HOST:]PORT",
            help="Serve /healthz and /metrics. The host defaults to 127.0.0.1.",
        )

    def prepare(self) -> None:
        """The worker checks for itself, since it can wait for a database that is starting."""

    def run_worker(self, settings: WorkerOptions, options: dict[str, Any]) -> None:
        logs.show_on_console(options["verbosity"])
        # Start-up's objects live as long as the process; spare the collector from scanning them.
        gc.freeze()
        # A read keeps thousands of objects alive for a moment, which is no reason to collect.
        gc.set_threshold(20_000)
        worker = Worker(settings)
        if options.get("reload"):
            self._run_reloading(worker, options)
            return
        with worker.stopped_by_signals():
            self._run(worker, options)

    def _run(self, worker: Worker, options: dict[str, Any]) -> None:
        if options["listen"]:
            host, port = options["listen"]
            endpoint.serve(host, port, worker.is_healthy)
        worker.run()

    def _run_reloading(self, worker: Worker, options: dict[str, Any]) -> None:
        def run_in_thread() -> None:
            try:
                self._run(worker, options)
            except Refused as error:
                self.stderr.write(str(error))
                os._exit(1)

        try:
            autoreload.run_with_reloader(run_in_thread)
        finally:
            worker.stop_and_wait()
