"""Hide secrets in whatever is logged, stored as an error, or shown."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from streams_app.core import secrets
from streams_app.core.escapes import Unescaped

MASK = "********"
_SCHEME = re.compile(r"^(bearer|token|basic|apikey) ", re.IGNORECASE)
_SHORTEST_IN_DATA = 8
"""Data is searched only for longer values, or `"token_count": 1024` would hide order 1024."""

Place = tuple[str, ...]
"""The names that lead to a value. An item has the place of its list."""
Secrets = frozenset[str]
StandIn = Callable[[Place, Any], str]


def _stars(place: Place, hidden: Any) -> str:
    return MASK


def secrets_in(*payloads: Any) -> Secrets:
    """What an error about this JSON data must not repeat."""
    hidden: list[Any] = []

    def collect(place: Place, secret: Any) -> str:
        hidden.append(secret)
        return MASK

    _replace(list(payloads), (), secrets.Known(), collect)
    return frozenset(_texts(hidden)) - {MASK}


def mask(value: Any, known: Secrets = frozenset(), *, stand_in: StandIn = _stars) -> Any:
    """Copy text or JSON data, with a stand-in for each secret.

    A secret is what has a sensitive name, or repeats a secret of the value or a `known` one.
    """
    shortest = secrets.SHORTEST if isinstance(value, str) else _SHORTEST_IN_DATA
    texts = (text for text in known | secrets_in(value) if len(text) >= shortest)
    return _replace(value, (), secrets.Known(texts), stand_in)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        # An error may quote "Bearer abc" without its first word.
        yield from (value, Unescaped(value).text, _SCHEME.sub("", value))
    elif value is not None and not isinstance(value, bool):
        yield json.dumps(value, default=str)


def _replace(value: Any, place: Place, known: secrets.Known, stand_in: StandIn) -> Any:
    if isinstance(value, dict):
        return {
            name: stand_in((*place, name), item)
            if secrets.is_sensitive(name)
            else _replace(item, (*place, name), known, stand_in)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_replace(item, place, known, stand_in) for item in value]
    if not isinstance(value, str):
        return value
    pieces, done = [], 0
    for start, end, name in secrets.find(value, known):
        pieces += [value[done:start], stand_in((*place, name), value[start:end])]
        done = end
    return "".join(pieces) + value[done:]
