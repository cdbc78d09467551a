"""Read times that PostgreSQL can hold and Python cannot, such as `infinity`, as their text."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

from django.db import DataError

T = TypeVar("T")
_OIDS = (1082, 1083, 1266, 1114, 1184, 1186)
"""Of date, time, timetz, timestamp, timestamptz and interval."""


@cache
def _lenient(psycopg: Any, strict: Any) -> type:
    class Lenient(psycopg.adapt.Loader):  # type: ignore[misc]
        timezone = getattr(strict, "timezone", None)  # Django reads it from its own loader.

        def __init__(self, oid: int, context: Any = None) -> None:
            super().__init__(oid, context)
            self._strict = strict(oid, context)

        def load(self, data: Any) -> Any:
            try:
                return self._strict.load(data)
            except psycopg.DataError:
                return bytes(data).decode()

    return Lenient


def _read_with_psycopg(connection: Any, read: Callable[[], T]) -> T:
    psycopg, adapters = connection.Database, connection.connection.adapters
    strict = {oid: adapters.get_loader(oid, psycopg.pq.Format.TEXT) for oid in _OIDS}
    try:
        for oid, loader in strict.items():
            adapters.register_loader(oid, _lenient(psycopg, loader))
        return read()
    finally:
        for oid, loader in strict.items():
            adapters.register_loader(oid, loader)


def _cast(strict: Any, text: str | None, cursor: Any) -> Any:
    try:
        # psycopg2 would turn these into the last or the first day that Python has.
        return text if text in ("infinity", "-infinity") else strict(text, cursor)
    except (ValueError, OverflowError):
        return text


def _read_with_psycopg2(connection: Any, read: Callable[[], T]) -> T:
    connection.close_if_health_check_failed()
    connection.ensure_connection()
    extensions, casters = connection.Database.extensions, connection.connection.string_types
    own = dict(casters)
    try:
        for oid in _OIDS:
            strict = own.get(oid, extensions.string_types[oid])
            casters[oid] = extensions.new_type((oid,), "LENIENT", partial(_cast, strict))
        return read()
    finally:
        casters.clear()
        casters.update(own)


def with_any_time(connection: Any, read: Callable[[], T]) -> T:
    driver = connection.Database
    if driver.__name__ == "psycopg2":
        return _read_with_psycopg2(connection, read)
    try:
        return read()
    except (DataError, driver.DataError) as error:
        # psycopg's own refusal has no SQLSTATE, and leaves the transaction usable.
        if getattr(error.__cause__ or error, "sqlstate", True) or driver.__name__ != "psycopg":
            raise
        return _read_with_psycopg(connection, read)
