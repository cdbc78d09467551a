"""Make an event a dead letter: store it, announce it and run `on_dead`, in one transaction."""

import threading
from typing import Any

from django.db import connections, transaction

from streams_app import clock
from streams_app.consuming import lines
from streams_app.consuming.activity import Activity, Running
from streams_app.consuming.delivery import Delivery
from streams_app.consuming.execution import (
    USER_ERRORS,
    HandlerFailed,
    blame,
    call_user_code,
    log_hook_failure,
    require_committable,
)
from streams_app.consuming.failure import Failure
from streams_app.declarations import registry
from streams_app.models import FailedEvent
from streams_app.publishing import outbox
from streams_app.storage import sql

ANNOUNCEMENT = "dead_letter"


def bury(
    delivery: Delivery,
    failure: Failure,
    columns: dict[str, Any],
    activity: Activity,
    *,
    call_on_dead: bool,
) -> None:
    """Raises `Superseded` if the event already has a row, or its row has changed hands."""
    group, handler = delivery.group, delivery.handler
    alias = group.options.using
    columns = columns | {"state": FailedEvent.State.DEAD, "due_at": None}
    columns["first_dead_at"] = (delivery.row and delivery.row.first_dead_at) or clock.now()
    if not group.options.strict:
        columns["line"] = None
    if call_on_dead and handler is not None and handler.on_dead is not None:
        thread = threading.get_ident()
        # The row's lock holds the claim from here, and renewing it would block the heartbeat.
        activity.claims.pop(thread, None)
        running = activity.running[thread] = Running(handler, [delivery], "")
        try:
            _bury_and_call(running, failure, columns)
            return
        except HandlerFailed as failed:
            columns |= on_dead_columns(failure, Failure.of(failed.error, delivery))
        finally:
            del activity.running[thread]
    with sql.guarded_transaction(alias):
        _store_and_announce(delivery, failure, columns)


def on_dead_columns(failure: Failure, own: Failure) -> dict[str, str]:
    return {
        "error": f"{failure.message}\non_dead also failed: {own.message}",
        "traceback": f"{failure.traceback}\non_dead also failed:\n{own.traceback}",
    }


def _bury_and_call(running: Running, failure: Failure, columns: dict[str, Any]) -> None:
    """If `on_dead` fails, even as late as the commit, nothing here is kept."""
    delivery, handler = running.deliveries[0], running.handler
    assert handler.on_dead is not None
    alias = delivery.group.options.using
    connection = connections[alias]
    committed: list[None] = []
    session = None
    try:
        with sql.guarded_transaction(alias, idle=handler.timeout):
            connection.on_commit(lambda: committed.append(None))
            _store_and_announce(delivery, failure, columns)
            sql.restore_lock_wait(alias)
            session = connection.connection
            with transaction.atomic(using=alias):
                call_user_code(running, handler.on_dead, delivery.event(), failure.error)
                require_committable(connection)
    except USER_ERRORS as error:
        if committed:
            log_hook_failure(running, error)
        elif session is None:
            raise
        else:
            raise blame(alias, error, session) from error


def _store_and_announce(delivery: Delivery, failure: Failure, columns: dict[str, Any]) -> None:
    lines.store(delivery, **columns)
    group, named = delivery.group, lines.describing_columns(delivery)
    data = {"stream": group.stream.name, "group": group.name, "entry_id": delivery.entry.id}
    data |= {name: named[name] for name in ("event_id", "type", "key", "business_id")}
    key = delivery.message.key if delivery.message else None
    message = outbox.new_message(ANNOUNCEMENT, data | {"reason": failure.summary}, key=key)
    outbox.write(group.options.using, registry.options_of(f"{group.stream.name}:dlq"), [message])
