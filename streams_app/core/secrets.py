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
_WINDOW = 16
"""Any part of a long value that has this length counts too, since errors cut values short."""
_MOST_LAYERS = 4

# By the text that each needs. The group is the secret. A long user name, or one alone, is a token.
_UNNAMED = {
    "://": re.compile(r"""://(?:[^/\s:@"]{0,23}:(?!@|x-oauth))?([^\s/"]+)@"""),
    "earer ": re.compile(r"\b[Bb]earer ([\w.~+/=-]{8,})"),
    "PRIVATE KEY": re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----([^-]+)"),
}
_NAME = re.compile(
    r"""(?<![\w-])(?P<plain>[\w-]++(?:\[[\w-]*+\]|\.[\w-]++(?=["'=])){0,4}+)  # user[token]=
        ["'\])]{0,2}+[ \t]*+(?:=>|:|=(?!=))[ \t]*+(?:\s++(?=["'\[{]))?        # "token":
    |\(b?["'](?P<pair>[\w-]++)["'],\s*+(?=b?["'])                             # ('token',
    |\((?P<columns>[\w, ]{1,300}+)\)=(?=\()                                   # (token, id)=
    |<(?P<element>[\w:-]++)(?:\s[^<>]{0,300}+)?>                              # <token>
    """,
    re.VERBOSE,
)
_QUOTED = r"""b?"(?P<double>(?:[^"\\]|\\.)*+)"?|b?'(?P<single>(?:[^'\\]|\\.)*+)'?"""
_STRING = re.compile(_QUOTED, re.DOTALL)
_ITEM = re.compile(rf"""{_QUOTED}|[][(){{}}]|(?P<bare>[^][(){{}}"',:\s]+)""", re.DOTALL)
_IN_QUERY = re.compile(r"""[^&\s"<>]*""")
_IN_ELEMENT = re.compile(r"<!\[CDATA\[.{0,5000}?\]\]>|[^<]*+(?=</)|", re.DOTALL)
# A comma or an ampersand ends it only where something else begins.
_BARE = re.compile(r"""(?:[^,}&\n]|,(?![\s"'}\]])|&(?![][\w.%-]++=))*+""")


class Span(NamedTuple):
    start: int
    end: int
    name: str = ""


class Known:
    """Values to look for, at a cost that does not grow with their number."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        forms = {form for value in values for form in (value, value.replace(" ", "+"))}
        starts = ((form, range(max(len(form) - _WINDOW, 0) + 1)) for form in forms)
        self._parts = {form[at : at + _WINDOW] for form, each in starts for at in each}
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for part in self._parts:
            self._lengths[part[:SHORTEST]].add(len(part))

    def find(self, text: str) -> Iterator[Span]:
        for start in range(len(text) if self._parts else 0):
            for length in self._lengths.get(text[start : start + SHORTEST], ()):
                if start + length <= len(text) and text[start : start + length] in self._parts:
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


def _bare(text: str, name: re.Match[str]) -> tuple[int, int]:
    in_query = text[name.start() - 1 : name.start()] in ("?", "&") and name[0].endswith("=")
    pattern = _IN_ELEMENT if name["element"] else _IN_QUERY if in_query else _BARE
    value = pattern.match(text, name.end())
    assert value is not None
    return name.end(), name.end() + len(value[0].rstrip("\"'),\\ \r"))


def _named(text: str) -> Iterator[Span]:
    """A stray quote can make one value swallow the next name, so values are searched too."""
    position, covered, exceptions = 0, 0, cache(_exception_names)
    while found := _NAME.search(text, position):
        name, position = found[str(found.lastgroup)], found.end(str(found.lastgroup))
        if not is_sensitive(name):
            continue
        # "InvalidTokenError: it has expired" names no value.
        could_be_error = found[0] == f"{name}: " and name[0].isupper()
        if could_be_error and (name.endswith(("Error", "Exception")) or name in exceptions()):
            continue
        if string := _STRING.match(text, found.end()):
            spans = [string.span(str(string.lastgroup))]
        elif text.startswith(("[", "{", "("), found.end()):
            spans = list(_items(text, found.end()))
            position = spans[-1][1] if spans else found.end()
        else:
            spans = [_bare(text, found)] if found.end() >= covered else []
        for start, end in spans:
            covered = max(covered, end)
            yield Span(start, end, name)


def _all(text: str, known: Known, layers: int) -> Iterator[Span]:
    if is_sensitive(text):
        yield from _named(text)
    for name, pattern in _UNNAMED.items():
        for found in pattern.finditer(text) if name in text else ():
            yield Span(*found.span(1), name)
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
