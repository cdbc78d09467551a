"""Fixtures and migrations publish nothing. A migration may even run before the outbox exists."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, wraps
from typing import Any

from django.core.serializers.base import DeserializedObject
from django.db.migrations import Migration
from django.db.models.signals import post_migrate

from streams_app.db.aliases import has_table
from streams_app.models import DatabaseToken
from streams_app.tracking.capture import muted


def _mute(owner: Any, name: str, when: Callable[..., bool] = lambda **kwargs: True) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with muted() if when(**kwargs) else nullcontext():
            return method(*args, **kwargs)

    setattr(owner, name, wrapper)


def _has_no_outbox(using: str = "default", **kwargs: Any) -> bool:
    """As after `migrate` of one other app."""
    return not has_table(using, DatabaseToken)


@cache
def install() -> None:
    # `raw=True` marks a fixture's rows, but not the many-to-many members that follow them.
    _mute(DeserializedObject, "save")
    _mute(DeserializedObject, "save_deferred_fields")
    _mute(Migration, "apply")
    _mute(Migration, "unapply")
    _mute(post_migrate, "send", _has_no_outbox)
