"""Find the secrets in a text: by the name in front of them, or because they are known."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from streams_app.conf import get_settings
from streams_app.core.escapes import Unescaped

SHORTEST = 4
"""A shorter value is hidden under its name only. Elsewhere it would match by chance."""
_MOST_LAYERS = 4

_URL_LOGIN = re.compile(r"""://(?:[^/\s:@"]{0,200}:([^\s/"]{1,500})|([^/\s:@"?#]{1,500}))@""")
_BEARER = re.compile(r"\bBearer ([\w.~+/=-]{8,})")
# As in `token=`, `"token": `, `user[token]=`, `Key (token)=`, `('token', ` and `<token>`.
_NAME = re.compile(
    r"""(?<![\w-])([\w-]++)["'\])]{0,2}+[ \t]*+(?:=>|:|=(?!=))[ \t]*+(?:\s++(?=["'\[{]))?"""
    r"""|\(b?["']([\w-]++)["'],\s*+(?=b?["'])"""
    r"""|<([\w-]++)>"""
)
_QUOTED = r"""b?"(?P<double>(?:[^"\\]|\\.)*+)"?|b?'(?P<single>(?:[^'\\]|\\.)*+)'?"""
_STRING = re.compile(_QUOTED, re.DOTALL)
_ITEM = re.compile(rf"""{_QUOTED}|[][(){{}}]|(?P<bare>[^][(){{}}"',:\s]+)""", re.DOTALL)
_IN_QUERY = re.compile(r"""[^&\s"<>]*""")
_IN_ELEMENT = re.compile(r"[^<]*")
_BARE = re.compile(r"[^,}&\n]*")


class Span(NamedTuple):
    start: int
    end: int
    name: str = ""


class Known:
    """Values to look for, at a cost that does not grow with their number."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._values = {form for value in values for form in (value, value.replace(" ", "+"))}
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for value in self._values:
            self._lengths[value[:SHORTEST]].add(len(value))

    def find(self, text: str) -> Iterator[Span]:
        for start in range(len(text) if self._values else 0):
            for length in self._lengths.get(text[start : start + SHORTEST], ()):
                if start + length <= len(text) and text[start : start + length] in self._values:
                    yield Span(start, start + length)


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


@cache
def _words(fields: tuple[str, ...]) -> list[str]:
    return list(map(_letters, fields))


def is_sensitive(name: str) -> bool:
    return any(map(_letters(name).__contains__, _words(tuple(get_settings().mask_fields))))


def _exception_names() -> set[str]:
    names, kinds = set(), [BaseException]
    while kinds:
        names.add((kind := kinds.pop()).__name__)
        kinds += kind.__subclasses__()
    return names


def _items(text: str, start: int) -> Iterator[tuple[int, int]]:
    """What a bracket holds, item by item, so that a mistake between two stays in sight."""
    depth = 0
    for item in _ITEM.finditer(text, start):
        if item.lastgroup:
            yield item.span(item.lastgroup)
        elif not (depth := depth + (1 if item[0] in "[({" else -1)):
            return


def _value(text: str, name: re.Match[str]) -> Iterable[tuple[int, int]]:
    start = name.end()
    if string := _STRING.match(text, start):
        return [string.span(str(string.lastgroup))]
    if text.startswith(("[", "{", "("), start):
        return _items(text, start)
    in_query = text[name.start() - 1 : name.start()] in ("?", "&") and name[0].endswith("=")
    bare = (_IN_ELEMENT if name[3] else _IN_QUERY if in_query else _BARE).match(text, start)
    assert bare is not None
    return [(start, start + len(bare[0].rstrip("\"'),\\ \r")))]


def _named(text: str) -> Iterator[Span]:
    done, exceptions = 0, cache(_exception_names)
    while found := _NAME.search(text, done):
        name, done = found[found.lastindex or 0], found.end()
        if not is_sensitive(name):
            continue
        # "InvalidTokenError: it has expired" names no value.
        could_be_error = found[0] == f"{name}: " and name[0].isupper()
        if could_be_error and (name.endswith(("Error", "Exception")) or name in exceptions()):
            continue
        for start, end in _value(text, found):
            yield Span(start, done := end, name)


def _all(text: str, known: Known, layers: int) -> Iterator[Span]:
    if is_sensitive(text):
        yield from _named(text)
    for pattern, name in ((_URL_LOGIN, "://"), (_BEARER, "Bearer")):
        for found in pattern.finditer(text) if name in text else ():
            yield Span(*found.span(found.lastindex or 0), name)
    yield from known.find(text)
    if layers and any(map(text.__contains__, "%\\&")) and (inner := Unescaped(text)).text != text:
        for start, end, name in _all(inner.text, known, layers - 1):
            yield Span(inner.original_position(start), inner.original_position(end), name)


def find(text: str, known: Known) -> list[Span]:
    """In order, and without overlaps."""
    spans: list[Span] = []
    for span in sorted(_all(text, known, _MOST_LAYERS)):
        if spans and span.start <= (last := spans[-1]).end:
            spans[-1] = Span(last.start, max(last.end, span.end), last.name or span.name)
        elif span.start < span.end:
            spans.append(span)
    return spans
