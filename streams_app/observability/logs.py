"""The workers' default log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache


@lru_cache(maxsize=1)
def _format_second(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


class _ConsoleFormatter(logging.Formatter):
    """The standard formatter takes several percent of a quick handler's time."""

    def format(self, record: logging.LogRecord) -> str:
        stamp = f"{_format_second(int(record.created))}.{int(record.msecs):03}"
        text = super().format(record) if record.exc_info else record.getMessage()
        return f"{stamp} {record.levelname:<7} {text}"


@contextmanager
def shown_on_console(verbosity: int) -> Iterator[None]:
    """Unless the project's LOGGING speaks of this logger, show each outcome."""
    logger = logging.getLogger("streams_app")
    level, handler = logger.level, logging.StreamHandler()
    handler.setFormatter(_ConsoleFormatter())
    if level == logging.NOTSET:
        logger.setLevel({0: logging.WARNING, 1: logging.INFO}.get(verbosity, logging.DEBUG))
    if not logger.hasHandlers():
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
