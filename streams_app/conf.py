"""`settings.STREAMS`, validated."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from typing import Any
from urllib.parse import quote, urlsplit

from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver

from streams_app.core.clock import parse_duration, to_seconds

DAY = 86400.0


class SecretURL(str):
    """Django's error pages and mails show the `repr` of each setting, password and all."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "'********'"


@dataclass(frozen=True, kw_only=True)
class Settings:
    redis_url: str = field(default="redis://localhost:6379/0", repr=False)
    redis_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    redis_timeout: float = 5.0
    cluster: bool = False
    sentinels: Sequence[tuple[str, int]] = ()
    sentinel_service: str = ""
    sentinel_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    key_prefix: str = ""
    source: str = "streams_app"
    claim_after: float = 30.0
    wake_timeout: float = 0.25
    wake_in_tests: bool = False
    housekeeping_every: float = 10.0
    keep_outbox: float = 7 * DAY
    keep_processed: float = 30 * DAY
    keep_business_ids: float | None = None
    alert_age: float = 300.0
    middleware: Sequence[str] = ()
    mask_fields: Sequence[str] = (
        "password",
        "passwd",
        "token",
        "secret",
        "api_key",
        "private_key",
        "authorization",
        "cookie",
    )

    @property
    def redis_is_local(self) -> bool:
        """By its address. That may still be a tunnel's."""
        url = urlsplit(self.redis_url)
        host = self.redis_options.get("host") or url.hostname or "localhost"
        is_local = url.scheme == "unix" or re.fullmatch(r"localhost|::1|127(\.\d+){3}", host)
        return bool(is_local) and not self.sentinels and not self.cluster

    @property
    def is_laptop(self) -> bool:
        return bool(django_settings.DEBUG) and self.redis_is_local

    @property
    def heartbeat_every(self) -> float:
        return min(self.claim_after / 4, 5.0)

    @property
    def shortest_memory(self) -> float:
        """Seconds for which every dedup row is kept."""
        return min(
            self.keep_processed,
            math.inf if self.keep_business_ids is None else self.keep_business_ids,
        )

    @property
    def relay_lease(self) -> float:
        return min(self.claim_after, 6.0)


def _of_type(kind: type, description: str) -> Callable[[Any, str], Any]:
    def clean(value: Any, name: str) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {description}, not {type(value).__name__}.")
        return value

    return clean


_text = _of_type(str, "a string")
_options = _of_type(Mapping, "a dict")


_WORDS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0", ""], False
)


def _flag(value: Any, name: str) -> bool:
    """Text is accepted here and for times, since that is what the environment holds."""
    flag = _WORDS.get(str(value).strip().lower()) if isinstance(value, str | int) else None
    if flag is None:
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return flag


def _seconds(minimum: float) -> Callable[[Any, str], float]:
    def clean(value: Any, name: str) -> float:
        typed = parse_duration(value) if isinstance(value, str) else None
        seconds = to_seconds(value if typed is None else typed, name)
        if seconds < minimum:
            raise ValueError(f"{name} must be at least {minimum:g} (seconds), not {value!r}.")
        return seconds

    return clean


def _list(value: Any, name: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list, not {type(value).__name__}.")
    return value


def _texts(value: Any, name: str) -> tuple[str, ...]:
    return tuple(_text(item, f"Each of {name}") for item in _list(value, name))


def _source(value: Any, name: str) -> str:
    """CloudEvents wants a URI reference, so a name such as "My shop" is percent-encoded."""
    text = _text(value, name).strip()
    if not 1 <= len(text) <= 255 or not text.isprintable():
        raise ValueError(f"{name} must have 1 to 255 printable characters.")
    return quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", text), safe="%/:?#@!$&'()*+,;=")


def _url(value: Any, name: str) -> str:
    # No message repeats any part of the URL: in a malformed one, any part may be the password.
    url = re.sub("^valkey", "redis", _text(value, name).strip())
    if not url.startswith(("redis://", "rediss://", "unix://")):
        raise ValueError(
            f"{name} must start with redis://, rediss://, valkey://, valkeys:// or unix://, as in "
            "redis://localhost:6379/0."
        )
    try:
        parts = urlsplit(url)
        usable = parts.port != 0 and not parts.fragment
    except ValueError:
        usable = False
    if not usable or not (parts.path if parts.scheme == "unix" else parts.hostname):
        raise ValueError(
            f"{name} has no valid host and port. Write it as redis://user:password@host:6379/0, "
            "and percent-encode any / ? # or @ in the password."
        )
    database = parts.path.strip("/")
    if parts.scheme != "unix" and database and not database.isdecimal():
        raise ValueError(f"{name} must end in a database number, as in redis://localhost:6379/0.")
    return SecretURL(url)


def _sentinels(value: Any, name: str) -> list[tuple[str, int]]:
    addresses = []
    listed = value.replace(",", " ").split() if isinstance(value, str) else value
    for item in _list(listed, name):
        pair = item.strip().rsplit(":", 1) if isinstance(item, str) else item
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not str(pair[1]).isdecimal():
            raise ValueError(f'Each of {name} must be "host:port" or (host, port).')
        addresses.append((str(pair[0]).strip("[]"), int(pair[1])))
    return addresses


_CLEANERS: dict[str, Callable[[Any, str], Any]] = {
    "REDIS_URL": _url,
    "REDIS_OPTIONS": _options,
    "REDIS_TIMEOUT": _seconds(0.1),
    "CLUSTER": _flag,
    "SENTINELS": _sentinels,
    "SENTINEL_SERVICE": _text,
    "SENTINEL_OPTIONS": _options,
    "KEY_PREFIX": _text,
    "SOURCE": _source,
    "CLAIM_AFTER": _seconds(0.5),
    "WAKE_TIMEOUT": _seconds(0.01),
    "WAKE_IN_TESTS": _flag,
    "HOUSEKEEPING_EVERY": _seconds(0.1),
    "KEEP_OUTBOX": _seconds(0),
    "KEEP_PROCESSED": _seconds(0),
    "KEEP_BUSINESS_IDS": lambda value, name: (
        None if value in (None, "") else _seconds(0)(value, name)
    ),
    "ALERT_AGE": _seconds(0),
    "MIDDLEWARE": _texts,
    "MASK_FIELDS": _texts,
}


def read_settings() -> tuple[Settings, list[str]]:
    """Return the valid settings, and a message for each one that is not."""
    given = getattr(django_settings, "STREAMS", {})
    if not isinstance(given, Mapping):
        return Settings(), [f"STREAMS must be a dict, not {type(given).__name__}."]
    values, problems = {}, []
    for name, value in given.items():
        if name not in _CLEANERS:
            nearest = get_close_matches(str(name).upper(), _CLEANERS, n=1, cutoff=0)[0]
            problems.append(f"STREAMS has no setting {name!r}. Did you mean {nearest!r}?")
            continue
        try:
            values[name.lower()] = _CLEANERS[name](value, f"STREAMS[{name!r}]")
        except (TypeError, ValueError) as error:
            problems.append(str(error))
    result = Settings(**values)
    if bool(result.sentinels) != bool(result.sentinel_service):
        problems.append("STREAMS needs both 'SENTINELS' and 'SENTINEL_SERVICE', or neither.")
    if result.sentinels and result.cluster:
        problems.append("STREAMS cannot have both 'SENTINELS' and 'CLUSTER'.")
    if (result.sentinels or result.cluster) and result.redis_url.startswith("unix:"):
        problems.append("STREAMS cannot have a unix:// REDIS_URL with 'SENTINELS' or 'CLUSTER'.")
    return result, problems


@cache
def get_settings() -> Settings:
    result, problems = read_settings()
    if problems:
        raise ImproperlyConfigured(" ".join(problems))
    return result


def hide_url_from_error_reports() -> None:
    given = getattr(django_settings, "STREAMS", None)
    if isinstance(given, dict) and isinstance(given.get("REDIS_URL"), str):
        given["REDIS_URL"] = SecretURL(given["REDIS_URL"])


@receiver(setting_changed)
def _forget_settings(setting: str, **kwargs: Any) -> None:
    if setting == "STREAMS":
        get_settings.cache_clear()
