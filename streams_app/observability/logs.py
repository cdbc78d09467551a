"""The workers' default log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from streams_app.consumer import report
from streams_app.core import chunks

_ONE_WRITE = {"most_items": 100, "most_bytes": 3000}


@lru_cache(maxsize=1)
def _format_second(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


class _Console(logging.StreamHandler):  # type: ignore[type-arg]
    def format(self, record: logging.LogRecord) -> str:
        return _line(record.created, record.levelname, super().format(record))

    def print_info(self, lines: list[str]) -> None:
        start = _line(time.time(), "INFO", "")
        # A pipe keeps a write of up to 4,096 bytes apart from those of other processes.
        parts = chunks.bounded([f"{start}{line}\n" for line in lines], len, **_ONE_WRITE)
        with suppress(OSError, ValueError):
            for part in parts:
                self.stream.write("".join(part))
                self.stream.flush()


def _line(moment: float, level: str, text: str) -> str:
    return f"{_format_second(int(moment))}.{int(moment % 1 * 1000):03} {level:<7} {text}"


@contextmanager
def shown_on_console(verbosity: int) -> Iterator[None]:
    """Unless the project's LOGGING speaks of this logger, show each outcome."""
    logger, console = logging.getLogger("streams_app"), _Console()
    level = logger.level
    if level == logging.NOTSET:
        logger.setLevel({0: logging.WARNING, 1: logging.INFO}.get(verbosity, logging.DEBUG))
    if not report.logger.hasHandlers() and not report.logger.filters and report.logger.propagate:
        report.print_plainly = console.print_info
    if not logger.hasHandlers():
        logger.addHandler(console)
    try:
        yield
    finally:
        report.print_plainly = None
        logger.setLevel(level)
        logger.removeHandler(console)
