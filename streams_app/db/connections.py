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


def close_start_up_connections() -> None:
    """One query while the project loads fills Django's pool, which a worker never draws on."""
    close_connections()
    for connection in connections.all(initialized_only=True):
        if hasattr(connection, "close_pool"):
            connection.close_pool()
