"""Read any CloudEvent 1.0: flat, or as JSON in one field."""

import base64
import binascii
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from streams_app.core import clock, headers
from streams_app.core.ids import MAX_ID, clean_id, fitted_id
from streams_app.core.jsontext import encode_json, plain_binary
from streams_app.core.message import CONTEXT_ATTRIBUTES, FIELDS, NO_CONTEXT, Context, Message
from streams_app.core.text import printable
from streams_app.errors import InvalidEvent

KEY_FIELDS = ("partitionkey", "subject", "businessid", "id")
"""The first that an entry has is its key."""
_KNOWN = {*FIELDS, *KEY_FIELDS, *CONTEXT_ATTRIBUTES, "data_base64"}
_LEAP_SECOND = re.compile(r"(?<=\d\d:\d\d):60(\.\d+)?")
_ENTRY_ID = re.compile(r"[0-9]{1,20}-[0-9]{1,20}")
_VERSION = re.compile(r"[1-9][0-9]{0,5}")


def read_time(text: str) -> int:
    try:
        # `datetime` has no leap seconds, so one reads as the last moment before it.
        moment = datetime.fromisoformat(
            (_LEAP_SECOND.sub(":59.999999", text) if ":60" in text else text).upper()
        )
        if moment.tzinfo is not None:
            return clock.to_instant(moment if moment.tzinfo is UTC else moment.astimezone(UTC))
    except (ValueError, OverflowError):
        pass
    raise InvalidEvent(
        "The entry's 'time' field must be an RFC 3339 time with its offset, "
        "such as 2027-01-31T09:30:00Z."
    )


def required(named: Mapping[str, str], name: str, *, any_length: bool = False) -> str:
    if name not in named:
        raise InvalidEvent(f"The entry has no {name!r} field.")
    return (fitted_id if any_length else clean_id)(named[name], f"The entry's {name!r} field")


def key_of(named: Mapping[str, str]) -> str:
    name = next((name for name in KEY_FIELDS if named.get(name)), None)
    return required(named, name, any_length=True) if name else ""


def tenant_of(named: Mapping[str, str]) -> str:
    is_set = named.get(headers.TENANT, "").strip()
    return required(named, headers.TENANT, any_length=True) if is_set else ""


def _is_json(content_type: str) -> bool:
    return content_type.partition(";")[0].strip().lower().endswith(("/json", "+json"))


def _payload(content: bytes, content_type: str) -> tuple[str, bool]:
    """The data as JSON text, and whether it is binary."""
    with suppress(UnicodeDecodeError):
        if _is_json(content_type):
            return content.decode(), False
        if content_type.strip().lower().startswith("text/") or "xml" in content_type:
            return encode_json(content.decode()), False
    if _is_json(content_type):
        raise InvalidEvent("The entry's data is not UTF-8 text, though its content type is JSON.")
    return encode_json(plain_binary(content)), True


def _data(named: Mapping[str, str], data: bytes | None) -> tuple[str, bool]:
    content_type = named.get("datacontenttype", "")
    if data is not None:
        return _payload(data, content_type or "application/json")
    if "data_base64" not in named:
        return "{}", False
    try:
        content = base64.b64decode("".join(named["data_base64"].split()), validate=True)
    except (binascii.Error, ValueError):
        raise InvalidEvent("The entry's 'data_base64' field is not base64.") from None
    return _payload(content, content_type)


def _headers(named: Mapping[str, str]) -> dict[str, str]:
    """Our own, then the extensions of other producers."""
    others, own = {n: value for n, value in named.items() if n not in _KNOWN}, dict[str, str]()
    if "headers" in named:
        try:
            own = headers.merged(headers.clean(json.loads(named["headers"])))
        except (ValueError, RecursionError):
            others["headers"] = named["headers"]
    found = own or headers.usable(others)
    found.pop(headers.TENANT, None)
    return found | {headers.TENANT: tenant} if (tenant := tenant_of(named)) else found


def _context(named: Mapping[str, str]) -> Context:
    def text(name: str, limit: int = MAX_ID) -> str:
        return printable(named.get(name, ""))[:limit]

    version, found = named.get("typeversion", "1"), _headers(named)
    if not _VERSION.fullmatch(version):
        raise InvalidEvent("The entry's 'typeversion' field must be a whole number from 1 up.")
    context = Context(
        version=int(version),
        headers=found,
        correlation_id=text("correlationid") or headers.correlation_id(found),
        causation_id=text("causationid"),
        causation_hash=text("causationhash"),
        traceparent=text("traceparent"),
        tracestate=text("tracestate", 512),
        for_group=text("forgroup"),
        first_entry=first if _ENTRY_ID.fullmatch(first := text("firstentry")) else "",
    )
    return NO_CONTEXT if context == NO_CONTEXT else context


def _message(named: Mapping[str, str], data: tuple[str, bool], received: int) -> Message:
    if named["specversion"] != "1.0":
        raise InvalidEvent("The entry's 'specversion' is not 1.0.")
    event_id, key = required(named, "id", any_length=True), key_of(named)
    business_id = named.get("businessid", event_id)
    if business_id not in (event_id, f"{key}:{event_id}"):  # A tracked row's may be longer.
        business_id = required(named, "businessid")
    source = printable(named.get("source", ""))
    return Message(
        event_id,
        required(named, "type"),
        key,
        business_id,
        read_time(named["time"]) if "time" in named else received,
        data[0],
        named.get("previous", ""),
        source,
        _context(named),
        id_is_per_source=bool(source) and "businessid" not in named,
        is_binary=data[1],
    )


def from_flat(named: Mapping[str, str], data: bytes | None, received: int) -> Message:
    """`named` has all fields but the data, which need not be text."""
    return _message(named, _data(named, data), received)


def find_document(values: Iterable[bytes]) -> dict[str, Any] | None:
    """The first of these that is a whole CloudEvent in JSON."""
    for value in values:
        if b'"specversion"' in value:
            with suppress(ValueError, RecursionError):
                if isinstance(document := json.loads(value), dict) and "specversion" in document:
                    return document
    return None


def attributes_of(document: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in document.items()
        if value is not None and name != "data"
    }


def from_document(document: Mapping[str, Any], received: int) -> Message:
    named = {"specversion": ""} | attributes_of(document)
    has_json = "data" in document and "data_base64" not in named
    data = (encode_json(document["data"]), False) if has_json else _data(named, None)
    return _message(named, data, received)
