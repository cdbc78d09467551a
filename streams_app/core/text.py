"""Make other people's text safe to store, log and show."""

import json
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any

from streams_app.conf import get_settings

MASK = "********"
_SHORTEST_SECRET = 4
_URL_PASSWORD = re.compile(r"(://[^/\s:@]{0,200}:)[^\s/]{1,500}@|([?&]password=)[^\s&]+")
_NAMED_VALUE = re.compile(r"""([\w-]{1,100})(\\?["']?\s?[:=]\s?)("(?:[^"\\]|\\.)*"?|'[^']*'?)?""")
_BARE_VALUE = re.compile(r"[^,}&\n]*")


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


def hide_url_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(lambda m: f"{m[1]}{MASK}@" if m[1] else f"{m[2]}{MASK}", text)


def is_sensitive(name: str) -> bool:
    letters = _letters(name)
    return any(_letters(word) in letters for word in get_settings().mask_fields)


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def mask(value: Any) -> Any:
    """Copy JSON data with the values of sensitive fields hidden."""
    if isinstance(value, dict):
        return {name: MASK if is_sensitive(name) else mask(item) for name, item in value.items()}
    if isinstance(value, list):
        return [mask(item) for item in value]
    return _mask_named_values(hide_url_passwords(value)) if isinstance(value, str) else value


def _mask_named_values(text: str) -> str:
    """Hide `password=…` and `"token": …` inside text, such as JSON that does not parse."""
    if not is_sensitive(text):
        return text
    pieces, done = [], 0
    while found := _NAMED_VALUE.search(text, done):
        pieces.append(text[done : found.end(2)])
        done = found.end(2)
        if is_sensitive(found[1]):
            bare = _BARE_VALUE.match(text, done)
            done = found.end() if found[3] or bare is None else bare.end()
            pieces.append(MASK)
    return "".join(pieces) + text[done:]


def scrub(text: str, *payloads: Any) -> str:
    """Hide the payloads' sensitive values wherever an error message repeats them."""
    for secret in sorted(set(_secrets(list(payloads))), key=len, reverse=True):
        for spelling in {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]}:
            text = text.replace(spelling, MASK)
    return hide_url_passwords(text)


def _secrets(value: Any, sensitive: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _secrets(item, sensitive or is_sensitive(name))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets(item, sensitive)
    elif sensitive and isinstance(value, str | int) and len(str(value)) >= _SHORTEST_SECRET:
        yield str(value)
