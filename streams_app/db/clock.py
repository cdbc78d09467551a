"""The database's clock. It is the one clock that all processes share."""

from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper as Connection
from django.db.models import Expression

from streams_app.core.clock import SECOND
from streams_app.db.dialects import dialect_of
from streams_app.db.statements import fetch
from streams_app.models.fields import InstantField


class DatabaseNow(Expression):
    """The present, plus some seconds."""

    def __init__(self, plus: float = 0) -> None:
        super().__init__(output_field=InstantField())
        self.plus = int(plus * SECOND)

    def as_sql(self, compiler: Any, connection: Connection) -> Any:
        return f"({dialect_of(connection).now} + %s)", (self.plus,)


def database_now(alias: str) -> int:
    connection = connections[alias]
    return int(fetch(connection, f"SELECT {dialect_of(connection).now}")[0][0])
