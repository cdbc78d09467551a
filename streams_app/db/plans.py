"""Keep PostgreSQL's plan for a query that is repeated, since planning is most of its cost."""

import time
from collections.abc import Sequence
from itertools import count
from typing import Any

from streams_app.db import libpq

KEPT_FOR = 1.0
"""Seconds. A queue grows faster than its statistics, so a plan for an empty one must not last."""
_numbers = count()


def fetch(connection: Any, sql: str, params: Sequence[Any]) -> list[Any]:
    """Only on a session that stays ours. The parameters become part of the prepared statement."""
    plans: dict[object, tuple[str, float]] = vars(connection.connection).setdefault("streams", {})
    query, now = (sql, *params), time.monotonic()
    name, expires_at = plans.get(query, ("", 0.0))
    if now < expires_at:
        return libpq.fetch(connection, f"EXECUTE {name}", ())
    expired = [other for other, (_, until) in plans.items() if until <= now]
    script = "".join([f"DEALLOCATE {plans.pop(other)[0]}; " for other in expired])
    name = f"streams_app_{next(_numbers)}"
    rows = libpq.fetch(connection, f"{script}PREPARE {name} AS {sql}; EXECUTE {name}", params)
    plans[query] = (name, now + KEPT_FOR)
    return rows
