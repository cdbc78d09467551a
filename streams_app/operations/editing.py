"""Edit a payload without seeing its secrets."""

import json
import re
from collections import Counter
from typing import Any, NamedTuple

from django.utils.translation import gettext as _

from streams_app.core import codec
from streams_app.core.declarations import registry
from streams_app.core.entries import Entry
from streams_app.core.jsontext import encode_json
from streams_app.core.masking import MASK, Place, mask
from streams_app.errors import InvalidEvent, Refused
from streams_app.operations import payloads

_STAND_IN = re.compile(rf"{re.escape(MASK)}\((\d{{1,9}})\)")
_LONGEST_INDENTED = 200_000


class Hidden(NamedTuple):
    place: Place
    value: Any

    def fingerprint(self) -> tuple[Place, str]:
        return self.place, json.dumps(self.value)


def _hide(value: Any, *others: Any) -> tuple[Any, list[Hidden]]:
    """Each secret gets a number, which goes with it when list items are reordered or deleted."""
    hidden: list[Hidden] = []

    def stand_in(place: Place, secret: Any) -> str:
        hidden.append(Hidden(place, secret))
        return f"{MASK}({len(hidden)})"

    return mask(value, *others, stand_in=stand_in), hidden


def _strings(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _stray_stars(value: Any) -> Counter[str]:
    texts = (_STAND_IN.sub(" ", text) for text in _strings(value))
    return Counter(run for text in texts for run in re.findall(r"\*{4,}|\*\(\d+\)", text))


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, value in pairs:
        if name in named:
            raise ValueError(_("the name %(name)r appears twice") % {"name": name})
        named[name] = value
    return named


def _parse(text: str) -> Any:
    try:
        typed = json.loads(text.lstrip("\ufeff"), object_pairs_hook=_refuse_repeats)
        encode_json(typed)
    except (ValueError, RecursionError) as error:
        raise Refused(_("This is not valid JSON: %(reason)s") % {"reason": error}) from error
    return typed


class Editor:
    """For an event's data, or else for all the fields of an entry."""

    def __init__(self, stream: str, entry: Entry) -> None:
        self.stream = stream
        self.entry = entry
        self._original = payloads.content(stream, entry)
        self._whole = payloads.of_entry(stream, entry)
        self._shown, self._hidden = _hide(self._original, self._whole)
        is_raw = self._original == codec.raw_fields(entry.fields)
        self._message = None if is_raw else payloads.read(stream, entry)

    def text(self) -> str:
        text = payloads.as_text(self._shown)
        return text if len(text) <= _LONGEST_INDENTED else payloads.as_text(self._shown, None)

    def edited_entry(self, text: str) -> Entry:
        typed = _parse(text)
        if self._message is None:
            if not isinstance(typed, dict):
                raise Refused(_("Give the entry's fields as a JSON object."))
            named = _as_fields(self._reveal(_as_fields(typed)))
        else:  # Whatever format it came in, the edit is stored in ours.
            value = self._reveal(typed)
            is_binary = self._message.is_binary and isinstance(value, str)
            message = self._message._replace(data=encode_json(value), is_binary=is_binary)
            named = codec.raw_fields(message.to_fields())
        try:
            fields = [p.encode(errors="surrogateescape") for pair in named.items() for p in pair]
            edited = self.entry._replace(fields=fields)
            codec.decode(registry.options_of(self.stream), edited).to_event(self.stream)
        except (InvalidEvent, UnicodeEncodeError) as error:
            raise Refused(mask(str(error), self._whole)) from error
        return edited

    def _reveal(self, typed: Any) -> Any:
        numbers = Counter(int(n) for text in _strings(typed) for n in _STAND_IN.findall(text))
        if not self._hidden:
            return typed
        for number, times in numbers.items():
            if times > 1 or not 1 <= number <= len(self._hidden):
                raise Refused(_misplaced(number))
        if len(numbers) < len(self._hidden) and _stray_stars(typed) - _stray_stars(self._shown):
            raise Refused(
                _("A hidden value was changed. Leave it as it was shown, or type a real value.")
            )
        value = self._put_back(typed)
        # Masking it again shows that each is still hidden, and under the same names.
        found = Counter(hidden.fingerprint() for hidden in _hide(value, self._whole)[1])
        for number in numbers:
            found[fingerprint := self._hidden[number - 1].fingerprint()] -= 1
            if found[fingerprint] < 0:
                raise Refused(_misplaced(number))
        return value

    def _put_back(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._put_back(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._put_back, value))
        if not isinstance(value, str):
            return value
        if whole := _STAND_IN.fullmatch(value):
            return self._hidden[int(whole[1]) - 1].value
        return _STAND_IN.sub(lambda found: str(self._hidden[int(found[1]) - 1].value), value)


def _as_fields(named: dict[str, Any]) -> dict[str, str]:
    return {name: v if isinstance(v, str) else encode_json(v) for name, v in named.items()}


def _misplaced(number: int) -> str:
    text = _(
        "The hidden value %(value)s was copied, or moved to another field. "
        "Put it back, or type the real value."
    )
    return text % {"value": f"{MASK}({number})"}
