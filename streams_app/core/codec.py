"""Turn an entry into a message, whoever wrote it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from streams_app.core import cloudevents, deadline, headers
from streams_app.core.callbacks import reraise_interruption
from streams_app.core.cloudevents import required
from streams_app.core.declarations import StreamOptions
from streams_app.core.entries import Entry, Fields, id_instant
from streams_app.core.ids import MAX_ID, clean_id
from streams_app.core.jsontext import encode_json
from streams_app.core.masking import Secrets, secrets_in
from streams_app.core.message import FIELDS, MAX_DATA, OPTIONAL_FIELDS, Context, Message
from streams_app.core.text import error_text
from streams_app.errors import InvalidEvent

MAX_ENTRY = MAX_DATA + 32 * 1024  # Room for the attributes around the largest data.
ORDER_FIELDS = ("specversion", headers.TENANT, *cloudevents.KEY_FIELDS)
"""All that `order_key` needs of a flat CloudEvent."""
_USUAL_NAMES = [name.encode() for name in FIELDS[:-OPTIONAL_FIELDS]]
_ORIGIN_AT = FIELDS.index("outbox") * 2
_PLAIN_IDS = re.compile("\0".join([f"[!-~]{{1,{MAX_ID}}}"] * 4))
_DECODED = ("type", "data", "business_id", "key", "headers")


def origin_text(token: str, row_id: int) -> str:
    return f"{token}:{row_id}"


def origin(fields: Fields) -> tuple[str, int] | None:
    """The database token and the outbox row that a relay has written on an entry."""
    if len(fields) > _ORIGIN_AT and fields[_ORIGIN_AT] == b"outbox":
        token, _, row_id = fields[_ORIGIN_AT + 1].partition(b":")
        if row_id.isdigit() and len(row_id) < 19:
            return token.decode("latin-1"), int(row_id)
    return None


def by_name(fields: Fields) -> dict[bytes, bytes]:
    return dict(zip(fields[::2], fields[1::2], strict=True))


def scoped_key(stream: StreamOptions, key: str, tenant: str) -> bytes:
    """What events must share to keep their order."""
    return (f"{key}\0{tenant}" if tenant and stream.keys_per_tenant else key).encode()


def order_key(stream: StreamOptions, entry: Entry) -> bytes:
    """The scoped key of any entry. Empty if it has none."""
    return scoped_key(stream, *key_and_tenant(stream, entry))


def key_and_tenant(stream: StreamOptions, entry: Entry) -> tuple[str, str]:
    if b"specversion" not in entry.fields[::2]:
        with suppress(InvalidEvent):
            message = decode(stream, entry)
            return message.key, message.tenant
    return named_key_and_tenant(stream, entry)


def named_key_and_tenant(stream: StreamOptions, entry: Entry) -> tuple[str, str]:
    """As far as its fields give them, even if the rest cannot be read."""
    named, key, tenant = by_name(entry.fields), "", ""
    text = {n.decode(errors="replace"): v.decode(errors="replace") for n, v in named.items()}
    with suppress(InvalidEvent):
        if "specversion" in text:
            key = cloudevents.key_of(text)
            tenant = cloudevents.tenant_of(text)
        elif name := next(filter(text.get, stream.key_fields), None):
            key = required(text, name)
    return key, tenant


def decode(stream: StreamOptions, entry: Entry) -> Message:
    """Read an entry's attributes. Its JSON is parsed, and so checked, by `Message.to_event`."""
    size, names = sum(map(len, entry.fields)), entry.fields[::2]
    if size > MAX_ENTRY:
        raise InvalidEvent(f"The entry has {size:,} bytes; the limit is 1 MiB of data.")
    if names == _USUAL_NAMES and (message := _from_usual(entry.fields[1::2])):
        return message
    named = by_name(entry.fields)
    if len(named) < len(names):
        repeated = next(name for name, first in zip(names, [*named, None]) if name != first)  # noqa: B905
        shown = repeated[:MAX_ID].decode(errors="replace")
        raise InvalidEvent(f"The entry has the field {shown!r} more than once.")
    if b"specversion" in named:
        data = named.pop(b"data", None)
        return cloudevents.from_flat(_as_text(named), data, id_instant(entry.id))
    try:
        return _from_other_format(stream, named, entry)
    except InvalidEvent:
        if (document := cloudevents.find_document(named.values())) is None:
            raise
    return cloudevents.from_document(document, id_instant(entry.id))


def _from_usual(values: Fields) -> Message | None:
    """A shortcut for the entries that the relay writes. None leaves any doubt to the full check."""
    try:
        version, id_, source, type_, key, time, business_id, kind, data, _ = map(
            bytes.decode, values
        )
    except UnicodeDecodeError:
        return None
    ids = (id_, type_, key, business_id)
    if (version, kind) != ("1.0", "application/json") or not _PLAIN_IDS.fullmatch("\0".join(ids)):
        return None
    return Message(*ids, cloudevents.read_time(time), data, "", source)


def _as_text(named: Mapping[bytes, bytes]) -> dict[str, str]:
    try:
        return {name.decode(): value.decode() for name, value in named.items()}
    except UnicodeDecodeError as error:
        raise InvalidEvent(
            "The entry is not UTF-8 text. To read a binary format, give the Stream a decoder."
        ) from error


def _from_other_format(stream: StreamOptions, named: dict[bytes, bytes], entry: Entry) -> Message:
    event_id = entry.id if entry.partition < 0 else f"{entry.id}@{entry.partition}"
    blank = Message(event_id, "", event_id, event_id, id_instant(entry.id), "{}")
    if (decoder := stream.decoder) is not None:
        try:
            subject = (stream.name, *entry.fields)
            return deadline.limited(subject, lambda: _from_decoded(blank, decoder(dict(named))))
        except InvalidEvent:
            raise
        except BaseException as error:
            reraise_interruption(error)
            raise InvalidEvent(f"The decoder raised {error_text(error)}") from error
    if stream.reads_flat_entries:
        return _from_flat(stream, blank, _as_text(named))
    raise InvalidEvent(
        "The entry has no 'specversion' field. To read entries from another producer, "
        "give the Stream a decoder, or a type_field, business_id_field or key_field."
    )


def _from_decoded(blank: Message, decoded: Any) -> Message:
    if not (isinstance(decoded, Mapping) and {"type", "data"} <= decoded.keys() <= {*_DECODED}):
        found = (
            sorted(map(str, decoded)) if isinstance(decoded, Mapping) else type(decoded).__name__
        )
        raise InvalidEvent(
            "The decoder must return a dict with 'type' and 'data', and optionally "
            f"'business_id', 'key' or 'headers'. It returned {found}."
        )

    def given(name: str, default: str) -> str:
        value = decoded.get(name)
        return default if value is None else clean_id(value, f"The decoder's {name!r}")

    business_id = given("business_id", blank.id)
    own = headers.merged(headers.clean(decoded.get("headers") or {}))
    return blank._replace(
        type=clean_id(decoded["type"], "The decoder's 'type'"),
        key=given("key", business_id),
        business_id=business_id,
        data=encode_json(decoded["data"]),
        context=Context(headers=own, correlation_id=headers.correlation_id(own)),
    )


def _from_flat(stream: StreamOptions, blank: Message, named: dict[str, str]) -> Message:
    id_field = stream.business_id_field
    business_id = required(named, id_field) if id_field else blank.id
    return blank._replace(
        type=required(named, stream.type_field) if stream.type_field else "",
        key=required(named, stream.key_field) if stream.key_field else business_id,
        business_id=business_id,
        data=encode_json(named),
    )


def dump_fields(fields: Fields) -> str:
    """Any entry as ASCII JSON, byte for byte."""
    return encode_json([part.decode(errors="surrogateescape") for part in fields])


def load_fields(text: str) -> Fields:
    return [part.encode(errors="surrogateescape") for part in json.loads(text)]


def raw_fields(fields: Fields) -> dict[str, str]:
    """Every field of an entry as text, even a repeated one or one that is not UTF-8."""
    parts = [part.decode(errors="surrogateescape") for part in fields]
    named: dict[str, str] = {}
    for place, (name, value) in enumerate(zip(parts[::2], parts[1::2], strict=True), 1):
        named[f"{name} (field {place})" if name in named else name] = value
    return named


def secrets_of(stream: StreamOptions, entry: Entry) -> Secrets:
    try:
        message = decode(stream, entry)
    except InvalidEvent:
        message = None
    return secrets_with(message, entry.fields)


def secrets_with(message: Message | None, fields: Fields) -> Secrets:
    """Of an entry that was decoded already, or could not be."""
    with suppress(InvalidEvent):
        if message is not None:
            return message.secrets()
    return secrets_in(raw_fields(fields))
