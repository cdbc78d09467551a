"""Refuse to start, with the remedy, on what waiting would not mend."""

from collections.abc import Sequence

from django.db import connections
from django.db.migrations.executor import MigrationExecutor

from streams_app.broker import Broker, server
from streams_app.core.declarations import Group, registry
from streams_app.core.text import suggest
from streams_app.db.aliases import home_alias
from streams_app.errors import BrokerLoginFailed, BrokerUnavailable, Refused


def choose_groups(streams: Sequence[str], names: Sequence[str]) -> list[Group]:
    for stream in streams:
        _require_known("stream", stream, sorted(registry.streams))
    groups = [g for g in registry.groups() if not streams or g.stream.name in streams]
    for name in names:
        _require_known("group", name, sorted({str(g) if "/" in name else g.name for g in groups}))
    groups = [group for group in groups if not names or {group.name, str(group)} & set(names)]
    if not groups:
        raise Refused(
            "There is no handler to run. Declare one in an installed app's streams.py, "
            "or run `manage.py stream_relay` in a service that only publishes."
        )
    return groups


def _require_known(kind: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        choices = f"Choose from: {', '.join(known)}." if known else "No streams.py declares one."
        raise Refused(f"Unknown {kind} {name!r}.{suggest(name, known)} {choices}")


def require_migrated(groups: Sequence[Group] = ()) -> None:
    for alias in dict.fromkeys([home_alias(), *(group.options.using for group in groups)]):
        executor = MigrationExecutor(connections[alias])
        if executor.migration_plan(executor.loader.graph.leaf_nodes("streams_app")):
            option = "" if alias == "default" else f" --database {alias}"
            raise Refused(
                f"The streams_app tables on database {alias!r} are missing or out of date. "
                f"Run `manage.py migrate{option}`."
            )


def require_redis(*, now: bool) -> None:
    """A Redis that is down may come back, so it is refused only if it is needed `now`."""
    try:
        with Broker() as broker:
            server.ping(broker)
    except BrokerLoginFailed as error:
        raise Refused(str(error)) from error
    except BrokerUnavailable as error:
        if now:
            raise Refused(f"{error} Start it, or correct STREAMS['REDIS_URL'].") from error
