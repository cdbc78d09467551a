"""Our tables' IDs decide order, so their sequences must never be behind."""

import logging

from django.apps import apps
from django.db import connections

from streams_app.db.dialects import dialect_of
from streams_app.models import DatabaseToken

logger = logging.getLogger("streams_app")


def advance(alias: str) -> None:
    """Logical replication, for one, copies the rows and not the sequences."""
    models = apps.get_app_config("streams_app").get_models()
    tables = {m._meta.db_table for m in models if m._meta.managed and m._meta.auto_field}
    tables.remove(DatabaseToken._meta.db_table)  # Its one row is given its ID.
    connection = connections[alias]
    if behind := dialect_of(connection).advance_sequences(connection, sorted(tables)):
        logger.warning(
            "The ID sequence was behind, and has been advanced, in %s", ", ".join(behind)
        )
