from django.db.backends.base.base import BaseDatabaseWrapper as Connection

from streams_app.db.dialect import Dialect
from streams_app.db.mysql import MySQL
from streams_app.db.postgresql import PostgreSQL
from streams_app.db.sqlite import SQLite

DIALECTS: dict[str, Dialect] = {"postgresql": PostgreSQL(), "mysql": MySQL(), "sqlite": SQLite()}


def dialect_of(connection: Connection) -> Dialect:
    return DIALECTS[connection.vendor]
