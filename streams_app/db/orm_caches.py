"""Keep our tables out of ORM caches.

They change through raw SQL and `update()`, and are read against the clock. No cache follows that.
"""

from typing import Any

from django.apps import AppConfig, apps
from django.conf import settings


def opt_out(app: AppConfig) -> None:
    """Call this before any app is ready, since that is when the caches read their settings."""
    if apps.is_installed("cachalot"):
        uncached = getattr(settings, "CACHALOT_UNCACHABLE_APPS", ())
        settings.CACHALOT_UNCACHABLE_APPS = (*uncached, app.label)  # type: ignore[misc]
    if apps.is_installed("cacheops"):
        from cacheops.conf import prepare_profiles

        prepare_profiles()[f"{app.label}.*"] = None


def uncached(rows: Any) -> Any:
    """For the reads of a tracked table. Django-cachalot follows the transaction's writes itself."""
    return rows.nocache() if hasattr(rows, "nocache") else rows
