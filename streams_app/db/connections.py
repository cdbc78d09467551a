from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper as Connection

from streams_app.db.errors import DATABASE_ERRORS


def close(connection: Connection) -> None:
    try:
        connection.close()
    except DATABASE_ERRORS:
        connection.connection = None


def close_connections() -> None:
    """Drop this thread's connections: one that was cut keeps failing until it is closed."""
    for connection in connections.all(initialized_only=True):
        close(connection)
