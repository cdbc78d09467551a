"""Which database alias holds what, and what a database error means."""

from django.db import DatabaseError, InterfaceError, OperationalError, connections, router
from django.db.models import Model

from streams_app.declarations import registry
from streams_app.models import GroupRecord, OutboxEvent
from streams_app.storage import sql

DATABASE_ERRORS = (DatabaseError, InterfaceError)
_POSTGRES_LOCK_STATES = {"55P03", "40P01", "40001"}
_MYSQL_LOCK_CODES = {1205, 1213, 1020}


def home_alias() -> str:
    """The alias that holds the records of streams, groups and workers."""
    return router.db_for_write(GroupRecord)


def candidate_aliases() -> list[str]:
    """The aliases that may have an outbox, judging by the settings alone."""
    return [
        alias
        for alias, options in connections.settings.items()
        if not options["ENGINE"].endswith(".dummy")
        and not options["TEST"]["MIRROR"]
        and router.allow_migrate_model(alias, OutboxEvent)
    ]


def has_table(alias: str, model: type[Model] = OutboxEvent) -> bool:
    return model._meta.db_table in connections[alias].introspection.table_names()


def has_writable_outbox(alias: str) -> bool:
    """False for a replica, and for a database that was never migrated."""
    supported = connections[alias].vendor in sql.SUPPORTED_VENDORS
    return supported and has_table(alias) and not sql.is_read_only(alias)


def outbox_aliases(skip_on: tuple[type[Exception], ...] = ()) -> list[str]:
    """The aliases with an outbox. One that is down is left out, unless it is the home alias."""
    home = home_alias()
    found = [home]
    for alias in candidate_aliases():
        try:
            if alias != home and has_writable_outbox(alias):
                found.append(alias)
        except DATABASE_ERRORS:
            connections[alias].close()
        except skip_on:
            continue
    return found


def group_aliases() -> list[str]:
    return list(dict.fromkeys([home_alias(), *(g.options.using for g in registry.groups())]))


def is_sqlite_busy(error: BaseException) -> bool:
    name = getattr(error.__cause__, "sqlite_errorname", "")
    return name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))


def is_lock_error(error: BaseException) -> bool:
    """Whether the statement lost to another transaction, on a connection that still works."""
    if not isinstance(error, OperationalError):
        return False
    cause = error.__cause__
    state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
    code = error.args[0] if error.args else None
    return state in _POSTGRES_LOCK_STATES or code in _MYSQL_LOCK_CODES or is_sqlite_busy(error)


def close_connections() -> None:
    """Drop this thread's connections: one that was cut keeps failing until it is closed."""
    for connection in connections.all(initialized_only=True):
        try:
            connection.close()
        except DATABASE_ERRORS:
            connection.connection = None
