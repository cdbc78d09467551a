"""Read text as it was before a URL, JSON, `repr` or HTML escaped it."""

import html
import json
import re
from bisect import bisect_right
from urllib.parse import unquote

_BYTE = r"(?:%|\\x)"
_ESCAPE = re.compile(
    rf"""(?P<bytes>{_BYTE}[0-7][0-9a-f]|{_BYTE}[c-f][0-9a-f](?:{_BYTE}[89ab][0-9a-f]){{1,3}})
    |(?P<json>(?-i:\\u)d[89ab][0-9a-f]{{2}}(?-i:\\u)[0-9a-f]{{4}}|(?-i:\\u)[0-9a-f]{{4}}
        |(?-i:\\["\\/nrt]))
    |(?P<html>&(?:quot|amp|lt|gt|\#x27|\#39);)
    |\\'""",
    re.IGNORECASE | re.VERBOSE,
)


def _character(escape: re.Match[str]) -> str:
    if escape["bytes"]:
        return unquote(escape[0].lower().replace("\\x", "%"))
    if escape["json"]:
        return str(json.loads(f'"{escape[0]}"'))
    return html.unescape(escape[0]) if escape["html"] else "'"


class Unescaped:
    """One layer of escapes undone, with a way back to positions in the original."""

    def __init__(self, original: str) -> None:
        pieces, self._here, self._there = [], [0], [0]
        for escape in _ESCAPE.finditer(original):
            pieces.append(original[self._there[-1] : escape.start()] + _character(escape))
            self._here.append(self._here[-1] + len(pieces[-1]))
            self._there.append(escape.end())
        self.text = "".join(pieces) + original[self._there[-1] :]

    def original_position(self, position: int) -> int:
        piece = bisect_right(self._here, position) - 1
        return self._there[piece] + position - self._here[piece]
