"""The workers' default log, and what can be known about one that a project has set up."""

import logging
import time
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


def show_on_console(verbosity: int) -> None:
    """Unless the project's LOGGING speaks of this logger, show each outcome."""
    logger = logging.getLogger("streams_app")
    if logger.level == logging.NOTSET:
        logger.setLevel({0: logging.WARNING, 1: logging.INFO}.get(verbosity, logging.DEBUG))
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(_ConsoleFormatter())
        logger.addHandler(handler)


_TEXT_HANDLERS = (logging.StreamHandler, logging.FileHandler)
_TEXT_FORMATTERS = (type(None), logging.Formatter, _ConsoleFormatter)


def only_writes_text(logger: logging.Logger) -> bool:
    """False if a line could run any of the project's code, which might use the database."""
    source: logging.Logger | None = logger
    while source is not None:
        for handler in source.handlers:
            plain = type(handler) in _TEXT_HANDLERS and type(handler.formatter) in _TEXT_FORMATTERS
            if handler.filters or not plain:
                return False
        source = source.parent if source.propagate else None
    return not logger.filters and logging.getLogRecordFactory() is logging.LogRecord
