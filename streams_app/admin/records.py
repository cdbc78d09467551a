"""The outbox, scheduled events, processed events and the record of operator actions."""

import json
from typing import Any, ClassVar

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from streams_app.admin import tables
from streams_app.admin.base import context_facts, show_payload, show_time
from streams_app.core.declarations import registry
from streams_app.core.text import printable, shorten
from streams_app.models import OperatorAction, OutboxEvent, ProcessedEvent
from streams_app.operations import waiting
from streams_app.operations.dead_letters import Rows
from streams_app.operations.status import schedule_statuses


class OutboxAdmin(tables.TableAdmin):
    list_display: Any = ("subject", "type", "stream", "state", "published", "entry")
    list_filter: ClassVar[Any] = (tables.DatabaseFilter, tables.StreamFilter, "state")
    large_columns = ("data", "previous", "attributes")
    paginator = tables.CappedPaginator

    @admin.display(description=gettext_lazy("published"))
    def published(self, row: OutboxEvent) -> str:
        return show_time(row.created_at)

    @admin.display(description=gettext_lazy("entry"))
    def entry(self, row: OutboxEvent) -> str | None:
        return row.entry_id

    def details(self, request: HttpRequest, row: OutboxEvent) -> dict[str, Any]:
        facts = [
            (_("Stream"), row.stream),
            (_("State"), row.get_state_display()),
            (_("Key"), printable(row.key)),
            (_("Event ID"), row.event_id),
            (_("Published"), show_time(row.created_at)),
            (_("Due"), show_time(row.time) if row.time > row.created_at else ""),
            (_("First sent"), show_time(row.sent_at)),
            (_("Entry"), row.entry_id),
            *context_facts(row.to_context()),
        ]
        texts = [(_("Data"), row.data), (_("Previous values"), row.previous)]
        return {
            "facts": facts,
            "blocks": [(label, show_payload(json.loads(t))) for label, t in texts if t],
        }


class ScheduledAdmin(OutboxAdmin):
    list_display = ("subject", "type", "stream", "due", "published")
    list_filter = (tables.DatabaseFilter, tables.StreamFilter)
    ordering = ("position", "id")
    actions = ("run_now", "cancel")
    button_labels = {"run_now": gettext_lazy("Send now"), "cancel": gettext_lazy("Cancel event")}

    def has_run_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "run")

    def has_cancel_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "cancel")

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        schedules = [
            (stream, schedule, show_time(schedule.next_tick), show_time(schedule.owed_since))
            for stream, schedule in schedule_statuses()
            if request.GET.get("stream", stream) == stream
        ]
        return super().changelist_view(request, {"schedules": schedules})

    @admin.display(description=gettext_lazy("due"))
    def due(self, row: OutboxEvent) -> str:
        return show_time(row.time)

    @admin.action(description=gettext_lazy("Send selected events now"), permissions=["run"])
    def run_now(self, request: HttpRequest, rows: Rows) -> HttpResponse | None:
        return self.confirm_then(
            request,
            rows,
            waiting.send_scheduled_now,
            time_column="created_at",
            question=_("Scheduled events to send now: %(count)s."),
            done=_("Events now due: %(count)d."),
        )

    @admin.action(description=gettext_lazy("Cancel selected events"), permissions=["cancel"])
    def cancel(self, request: HttpRequest, rows: Rows) -> HttpResponse | None:
        return self.confirm_then(
            request,
            rows,
            waiting.cancel_scheduled,
            time_column="created_at",
            question=_("Scheduled events to cancel: %(count)s. They will never be sent."),
            done=_("Events cancelled: %(count)d."),
        )


class ProcessedAdmin(tables.TableAdmin):
    list_display = ("subject", "type", "stream_and_group", "attempt", "processed")
    list_filter = (tables.DatabaseFilter, tables.StreamFilter, tables.GroupFilter)
    paginator = tables.CappedPaginator

    @admin.display(description=gettext_lazy("processed"))
    def processed(self, row: ProcessedEvent) -> str:
        return show_time(row.processed_at)

    def details(self, request: HttpRequest, row: ProcessedEvent) -> dict[str, Any]:
        facts = [
            (_("Group"), registry.label(row.stream, row.group)),
            (_("Event ID"), printable(row.event_id)),
            (_("Processed"), show_time(row.processed_at)),
            (_("Attempt"), str(row.attempt)),
            (_("Tenant"), printable(row.tenant or "")),
        ]
        return {"facts": facts}


class OperatorActionAdmin(tables.TableAdmin):
    list_display = ("when", "actor", "action", "count", "summary")
    list_filter = ("action",)
    search_fields = ()
    paginator = tables.CappedPaginator

    @admin.display(description=gettext_lazy("time"))
    def when(self, row: OperatorAction) -> str:
        return format_html('<a href="{}">{}</a>', self.row_url(row), show_time(row.time))

    @admin.display(description=gettext_lazy("detail"))
    def summary(self, row: OperatorAction) -> str:
        return shorten(row.detail, 100)

    def get_search_results(self, request: HttpRequest, queryset: Rows, search_term: str) -> Any:
        return queryset, False

    def details(self, request: HttpRequest, row: OperatorAction) -> dict[str, Any]:
        facts = [
            (_("Time"), show_time(row.time)),
            (_("Events"), str(row.count)),
            (_("Detail"), row.detail),
        ]
        return {"facts": facts}
