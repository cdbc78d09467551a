"""Make other people's text safe to store, log and show."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from types import TracebackType


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, which forge log lines, drive terminals and break PostgreSQL."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def suggest(name: str, known: Iterable[str]) -> str:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def first_line(text: str) -> str:
    return text.partition("\n")[0]


def error_text(error: BaseException) -> str:
    """Its class and message, even if its `__str__` is broken."""
    try:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    except BaseException:
        return type(error).__name__


def traceback_text(error: BaseException) -> str:
    """Even if its `__getattr__` is broken, or that of its cause."""
    frames = _from_first_foreign(error.__traceback__)
    try:
        return "".join(traceback.format_exception(type(error), error, frames))
    except BaseException:
        return "".join(traceback.format_tb(frames)) + error_text(error)


def _from_first_foreign(whole: TracebackType | None) -> TracebackType | None:
    """Our way to user code is always the same, and costs more to format than a handler takes."""
    rest = whole
    while rest and str(rest.tb_frame.f_globals.get("__name__")).startswith("streams_app."):
        rest = rest.tb_next
    return rest or whole
