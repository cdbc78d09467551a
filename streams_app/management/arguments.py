"""Argument types that the commands share."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta

from django.utils import timezone
from django.utils.dateparse import parse_datetime

from streams_app.core.clock import parse_duration
from streams_app.errors import Refused

_DAYS_AGO = {"today": 0, "yesterday": 1}


def whole_number(least: int, most: int = 10**15) -> Callable[[str], int]:
    def parse(text: str) -> int:
        digits = text.strip().replace("_", "")
        if not digits.isdecimal() or len(digits) > 16 or not least <= int(digits) <= most:
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most:,}")
        return int(digits)

    return parse


def _refuse_months(text: str) -> None:
    if re.fullmatch(r"[\d. ]+M( ago)?", text.strip()):
        raise ArgumentTypeError(f"{text!r} may mean minutes or months; write it as 1m or as 30d")


def seconds(text: str) -> float:
    _refuse_months(text)
    if (found := parse_duration(text)) is None:
        raise ArgumentTypeError(f"{text!r} is not a duration such as 90, 90s, 5m, 1h30m or 1d")
    return found


def megabytes(text: str) -> int:
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?(?:([mg])i?b?)?", text.strip().lower())
    if not found or (size := int(float(found[1]) * (1024 if found[2] == "g" else 1))) < 1:
        raise ArgumentTypeError(f"{text!r} is not a size such as 512 (megabytes), 512M or 2G")
    return size


def _moment(text: str, time_of_day: time) -> datetime:
    text = text.strip()
    _refuse_months(text)
    ago = parse_duration(text.removesuffix(" ago")) if text[-1:].isalpha() else None
    try:
        if ago is not None or text.lower() == "now":
            return datetime.now(UTC) - timedelta(seconds=ago or 0)
        if text.lower() in _DAYS_AGO:
            day = timezone.localtime(datetime.now(UTC)).date()
            moment = datetime.combine(day - timedelta(_DAYS_AGO[text.lower()]), time_of_day)
        elif len(text) <= len("2027-01-31"):
            moment = datetime.combine(date.fromisoformat(text), time_of_day)
        else:
            text = text.upper().replace(" UTC", "Z")
            moment = parse_datetime(text) or datetime.fromisoformat(text)
        moment.replace(tzinfo=moment.tzinfo or timezone.get_current_timezone()).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ArgumentTypeError(
            f"{text!r} is not a time such as 2027-01-31, '2027-01-31 09:30', "
            "2027-01-31T09:30:00Z, yesterday, or 2h for two hours ago"
        ) from None
    if timezone.is_aware(moment):
        return moment
    local = timezone.make_aware(moment)
    if local.utcoffset() != local.replace(fold=1).utcoffset():
        raise ArgumentTypeError(f"the clocks change at {text!r}; add its offset, such as +01:00")
    return local


def start_time(text: str) -> datetime:
    return _moment(text, time.min)


def end_time(text: str) -> datetime:
    """A bare date includes the whole day."""
    return _moment(text, time.max)


def some_text(text: str) -> str:
    """An unset shell variable must not turn into a filter that matches everything."""
    if not text.strip():
        raise ArgumentTypeError("it is empty")
    return text.strip()


def stream_and_group(stream: str | None, group: str | None) -> tuple[str | None, str | None]:
    """Either may hold both, as `orders/shipping`, which is how groups are printed."""
    whole = group if stream is None else stream if group is None else None
    if whole and "/" in whole:
        stream, _, group = whole.partition("/")
    return stream, group


def required_group(stream: str | None, group: str | None) -> tuple[str, str]:
    found_stream, found_group = stream_and_group(stream, group)
    if found_stream is None or found_group is None:
        raise Refused("Name both the stream and the group, as in `orders shipping`.")
    return found_stream, found_group


def worker_name(text: str) -> str:
    if not re.fullmatch(r"[\w.:@-]{1,100}", text):
        raise ArgumentTypeError("a name is 1 to 100 letters, digits or _ . : @ -")
    return text


def address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host.strip("[]") or "127.0.0.1", whole_number(1, 65535)(port)
