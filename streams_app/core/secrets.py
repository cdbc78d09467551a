"""Find the secrets in a text: by the name in front of them, or because they are known."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from streams_app.conf import get_settings
from streams_app.core.escapes import Unescaped

SHORTEST = 4
"""A shorter value is hidden under its name only. Elsewhere it would match by chance."""
_WINDOW = 16
"""Any part of a value that has this length counts too, since errors cut values short."""
_SHORTEST_END, _DENSE_ENDS = 8, 32
_DOTS = ("...", "…")
_MOST_LAYERS = 4

# By the text that each needs. The group is the secret. A long user name, or one alone, is a token.
_UNNAMED = {
    "://": re.compile(r"""://(?:[^/\s:@"]{0,23}:(?!@|x-oauth))?([^\s/"]+)@"""),
    **dict.fromkeys(["earer ", "EARER "], re.compile(r"\b(?i:bearer) ++([\w.~+/=-]{8,})")),
    "PRIVATE KEY": re.compile(
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----((?:[^-]|-(?!----))++)"
    ),
}
_URL_PATH = re.compile(r"""https?://[^/\s]*+(/[^\s?#"'<>]*+)""")
_LONG_PART = re.compile(r"[\w:-]{20,}+", re.ASCII)
_CHANGE_OF_CASE = re.compile(r"[a-z]\d*+[A-Z]|[A-Z]\d*+[a-z]")
_WORDS = re.compile(r"(?:[A-Z]?[a-z]{2,}+|[A-Z]{2,}+(?![a-z])|\d++|[_:-])++")
_NAME = re.compile(
    r"""(?<![\w-])(?P<plain>[\w-]++(?:\[[\w-]*+\]|\.[\w-]++(?=["'=])){0,4}+)  # user[token]=
        ["'\])]{0,2}+[ \t]*+(?:=>|:|=(?!=))[ \t]*+(?:\s++(?=["'\[{]))?        # "token":
    |(?<![\w-])--(?P<option>[\w-]++)(?:["'],\s*+(?=b?["'](?!--))|[ ]++(?!--)) # --token
    |[(\[]b?["'](?P<pair>[\w-]++)["'],\s*+(?=b?["'])                          # ('token',
    |["'](?P<label>[\w-]++)["'],\s*+["'][Vv]alue["']:\s*+                     # "token", "value":
    |\((?P<columns>[\w, ]{1,300}+)\)=(?=\()                                   # (token, id)=
    |<(?P<element>[\w:-]++)(?:\s[^<>]{0,300}+)?>                              # <token>
    """,
    re.VERBOSE,
)
_QUOTED = r"""b?"(?P<double>(?:[^"\\]|\\.)*+)"?|b?'(?P<single>(?:[^'\\]|\\.)*+)'?"""
_STRING = re.compile(_QUOTED, re.DOTALL)
_ITEM = re.compile(rf"""{_QUOTED}|[][(){{}}]|(?P<bare>[^][(){{}}"',:\s]+)""", re.DOTALL)
_IN_QUERY = re.compile(r"""[^&\s"<>]*""")
_IN_COMMAND = re.compile(r"\S*")
_IN_ELEMENT = re.compile(r"<!\[CDATA\[.{0,5000}?\]\]>|[^<]*+(?=</)|", re.DOTALL)
# A comma or an ampersand ends it only where something else begins.
_BARE = re.compile(r"""(?:[^,}&\n]|,(?![\s"'}\]])|&(?![][\w.%-]++=))*+""")
_PROSE = re.compile(
    r"(?!bearer |basic |digest |token )(?:(?P<first>[a-z']+) (?:[a-z']+ ){0,2}?)??(?:an?|the|this"
    r"|it|is|was|has|have|not?|cannot|must|expired|invalid|missing|required|failed)\b(?![-_.=]\w)",
    re.IGNORECASE,
)
_NO_WORD = re.compile(r"(?<![^\s,])(?=[^\s,]*[A-Za-z]{2})(?=[^\s,]*\d)[^\s,]{8,}")


class Span(NamedTuple):
    start: int
    end: int
    name: str = ""


def _windows(value: str) -> Iterator[str]:
    """Values are mostly cut near an end. Far from one, these do not overlap."""
    last = max(len(value) - _WINDOW, 0)
    ends = (*range(min(_DENSE_ENDS, last)), *range(max(last - _DENSE_ENDS, 0), last + 1))
    return (value[at : at + _WINDOW] for at in (*ends, *range(_DENSE_ENDS, last, _WINDOW)))


def _ends(value: str) -> Iterator[str]:
    """A very short one counts only beside the dots that stand for the rest."""
    for length in range(SHORTEST - 1, min(len(value), _WINDOW)):
        for dots in _DOTS if length < _SHORTEST_END else [""]:
            yield from (value[:length] + dots, dots + value[-length:])


class Known:
    """Values to look for, at a cost that does not grow with their number."""

    def __init__(self, values: Iterable[str] = (), *, may_be_cut: bool = False) -> None:
        forms = {form for value in values for form in (value, value.replace(" ", "+"))}
        self._parts = {part for form in forms for part in _windows(form)}
        self._parts.update(part for form in forms if may_be_cut for part in _ends(form))
        self._lengths = sorted({*map(len, self._parts)})
        self._starts = {part[:SHORTEST] for part in self._parts}

    def find(self, text: str) -> Iterator[Span]:
        for start in range(len(text) if self._parts else 0):
            for length in self._lengths if text[start : start + SHORTEST] in self._starts else ():
                if (part := text[start : start + length]) in self._parts:
                    dots = next(filter(part.startswith, _DOTS), "")
                    end = part.removesuffix(next(filter(part.endswith, _DOTS), ""))
                    yield Span(start + len(dots), start + len(end))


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
    usual = _IN_QUERY if in_query else _BARE
    pattern = {"element": _IN_ELEMENT, "option": _IN_COMMAND}.get(str(name.lastgroup), usual)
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
        elif found.end() < covered:
            spans = []
        elif found[0] == f"{name}: " and (prose := _PROSE.match(text, found.end())):
            # "Invalid token: it has expired" gives a reason, which may still quote one.
            spans = [word.span() for word in _NO_WORD.finditer(text, *_bare(text, found))]
            spans += [prose.span("first")] if prose["first"] else []
            covered = _bare(text, found)[1]
        else:
            spans = [_bare(text, found)]
        for start, end in spans:
            covered = max(covered, end)
            yield Span(start, end, name)


def _in_paths(text: str) -> Iterator[Span]:
    """A webhook's URL often is its secret, as with Slack, Discord and Telegram."""
    for url in _URL_PATH.finditer(text) if "://" in text else ():
        for part in _LONG_PART.finditer(text, *url.span(1)):
            if len(_CHANGE_OF_CASE.findall(part[0])) > 2 and not _WORDS.fullmatch(part[0]):
                yield Span(*part.span(), "URL")


def _all(text: str, known: Known, layers: int) -> Iterator[Span]:
    yield from _in_paths(text)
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
