"""Instants are whole microseconds since the Unix epoch, which no time zone setting can move."""

import time
from datetime import UTC, datetime, timedelta

SECOND = 1_000_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
LONGEST_WAIT = 100 * 365 * 86400
_MICROSECOND = timedelta(microseconds=1)


def now() -> int:
    return time.time_ns() // 1000


def to_instant(moment: datetime) -> int:
    return (moment - EPOCH) // _MICROSECOND


def to_datetime(instant: int) -> datetime:
    return EPOCH + _MICROSECOND * instant


def to_seconds(duration: object, name: str) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be a timedelta or a number of seconds, not {duration!r}.")
    if not 0 <= seconds <= LONGEST_WAIT:
        raise ValueError(f"{name} must be between 0 seconds and 100 years, not {duration!r}.")
    return float(seconds)
