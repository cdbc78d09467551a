from importlib.util import find_spec
from typing import Any

from django.apps import AppConfig
from django.db.models.signals import post_migrate
from django.utils.module_loading import autodiscover_modules
from django.utils.translation import gettext_lazy as _


class StreamsAppConfig(AppConfig):
    name = "streams_app"
    verbose_name = _("Streams")
    default_auto_field = "django.db.models.BigAutoField"

    def import_models(self) -> None:
        from streams_app.db import orm_caches

        super().import_models()
        orm_caches.opt_out(self)

    def ready(self) -> None:
        from streams_app import checks, conf  # noqa: F401
        from streams_app.tracking import hooks

        conf.hide_url_from_error_reports()
        hooks.install_early_trackers()
        autodiscover_modules("streams")
        post_migrate.connect(_record_declarations, sender=self)
        if find_spec("opentelemetry") and find_spec("opentelemetry.trace"):
            from streams_app.observability import tracing

            tracing.install()


def _record_declarations(using: str, **kwargs: Any) -> None:
    """From here on nothing that a new group needs is trimmed, though it has no worker yet."""
    from streams_app.core.declarations import registry
    from streams_app.db import aliases, catalog
    from streams_app.models import GroupRecord

    if using == aliases.home_alias() and aliases.has_table(using, GroupRecord):
        catalog.record_declarations(registry.groups(), deploying=True)
