"""What all our admin pages share: permissions, links and rendering."""

from collections.abc import Callable
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

import django
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils import timezone
from django.utils.translation import gettext as _

from streams_app.core.message import Context
from streams_app.core.text import mask, printable, shorten
from streams_app.db import registration
from streams_app.operations import payloads

PAGE_TIMEOUT = 2.0
"""Seconds that a page waits for Redis."""
_LONGEST_PAYLOAD = 200_000


def show_time(moment: datetime | None) -> str:
    return timezone.localtime(moment).strftime("%Y-%m-%d %H:%M:%S") if moment else ""


def show_business_id(business_id: str, event_id: str) -> str:
    """A generated ID is mostly noise, so only its end is shown."""
    if event_id and len(event_id) > 20 and business_id.endswith(event_id):
        business_id = f"{business_id.removesuffix(event_id)}…{event_id[-6:]}"
    return shorten(printable(business_id), 60)


def show_payload(value: Any) -> str:
    return shorten(payloads.as_text(mask(value)), _LONGEST_PAYLOAD)


def context_facts(context: Context) -> list[tuple[str, str]]:
    headers = mask(dict(context.headers))
    return [
        (_("Version"), str(context.version) if context.version > 1 else ""),
        (_("Correlation ID"), printable(context.correlation_id)),
        (_("Caused by event"), printable(context.causation_id)),
        (_("Headers"), "\n".join(printable(f"{n}: {value}") for n, value in headers.items())),
    ]


class StreamsAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """Nothing is added, changed or deleted through Django's own forms."""

    class Media:
        css = {"all": ("streams_app/admin.css",)}

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def may(self, request: HttpRequest, verb: str, model: str = "") -> bool:
        user: Any = request.user
        return bool(user.has_perm(f"streams_app.{verb}_{model or self.opts.model_name}"))

    def route(
        self, pattern: str, view: Callable[..., HttpResponse], name: str, verb: str = "view"
    ) -> URLPattern:
        """`admin_view` asks only for staff, so each view also needs its own permission."""

        def checked(request: HttpRequest, **kwargs: Any) -> HttpResponse:
            if not (self.has_view_permission(request) and self.may(request, verb)):
                raise PermissionDenied
            registration.recall()
            return view(request, **kwargs)

        url_name = f"streams_app_{self.opts.model_name}_{name}"
        return path(pattern, self.admin_site.admin_view(checked), name=url_name)

    def url(self, model: str, name: str = "changelist", *args: Any, **query: Any) -> str:
        address = reverse(f"{self.admin_site.name}:streams_app_{model}_{name}", args=args)
        given = {key: value for key, value in query.items() if value is not None}
        return f"{address}?{urlencode(given)}" if given else address

    def url_if_allowed(
        self, request: HttpRequest, model: str, name: str = "changelist", *args: Any, **query: Any
    ) -> str:
        return self.url(model, name, *args, **query) if self.may(request, "view", model) else ""

    def render(
        self, request: HttpRequest, template: str, title: Any, **context: Any
    ) -> HttpResponse:
        request.current_app = self.admin_site.name
        own = {"title": title, "opts": self.opts, "list_url": self.url(str(self.opts.model_name))}
        own["breadcrumbs_are_a_list"] = django.VERSION >= (6, 1)
        everything = {**self.admin_site.each_context(request), **own, **context}
        return TemplateResponse(request, f"admin/streams_app/{template}.html", everything)


def actor(request: HttpRequest) -> str:
    return str(request.user.get_username())
