"""Dead letters and retrying events."""

from datetime import datetime
from functools import partial
from typing import Any

from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from streams_app.admin import tables
from streams_app.admin.base import actor, context_facts, show_payload, show_time
from streams_app.consumer.overtaking import overtaken
from streams_app.core.declarations import registry
from streams_app.core.text import mask, printable, shorten
from streams_app.errors import Refused
from streams_app.models import FailedEvent
from streams_app.operations import dead_letters, payloads, waiting
from streams_app.operations.dead_letters import Rows

MOST_CAUSES = 200


class FailureAdmin(tables.TableAdmin):
    large_columns = ("fields", "edited_fields", "traceback", "history")
    list_filter = (
        tables.DatabaseFilter,
        tables.StreamFilter,
        tables.GroupFilter,
        tables.TypeFilter,
        tables.CauseFilter,
        tables.RecentFilter,
    )

    @admin.display(description=gettext_lazy("error"))
    def summary(self, row: FailedEvent) -> str:
        return shorten(row.error.partition("\n")[0], 100)

    def details(self, request: HttpRequest, row: FailedEvent) -> dict[str, Any]:
        facts = [
            (_("Group"), registry.label(row.stream, row.group)),
            (_("Error"), row.error),
            (_("Cause"), row.cause),
            (_("Attempts"), str(row.attempts)),
            (_("Snoozes"), str(row.snoozes or "")),
            (_("Key"), printable(row.key)),
            (_("Event ID"), printable(row.event_id)),
            (_("Entry"), row.entry_id),
            (_("Stored"), show_time(row.created_at)),
        ]
        entry = row.entry()
        message = payloads.read(row.stream, entry)
        facts += context_facts(message.context) if message else []
        label = _("Data") if message else _("Raw entry")
        blocks = [(label, show_payload(payloads.content(row.stream, entry)))]
        if previous := payloads.previous(row.stream, entry):
            blocks.append((_("Previous values"), show_payload(previous)))
        if row.edited_fields:
            original = payloads.content(row.stream, row.original_entry())
            blocks.append((_("Original, before the edit"), show_payload(original)))
        history = [
            {**note, "time": show_time(datetime.fromisoformat(note["time"]))}
            for note in row.attempt_history()
        ]
        return {
            "facts": facts,
            "blocks": [*blocks, (_("Traceback"), row.traceback)],
            "history": history,
        }


def _order_warning(rows: Rows) -> str:
    count = overtaken(rows).count()
    text = _(
        "Later events of the same key have already been applied, or it is too long ago to tell "
        "(for %(count)s of these). "
        "They are replayed only if you confirm that this may happen out of order."
    )
    return text % {"count": f"{count:,}"} if count else ""


def _confirms_disorder(request: HttpRequest) -> bool:
    return request.POST.get("out_of_order") == "1"


class DeadLetterAdmin(FailureAdmin):
    list_display = ("subject", "type", "stream_and_group", "summary", "died")
    actions = ("replay", "discard")
    button_labels = {"replay": gettext_lazy("Replay"), "discard": gettext_lazy("Discard")}

    def has_replay_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "replay")

    def has_discard_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "discard")

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("causes/", self._causes_view, "causes"),
            self.route("<int:row_id>/edit/", self._edit_view, "edit", verb="edit"),
            *super().get_urls(),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        causes_url = self.url("deadletter", "causes", database=request.GET.get("database"))
        return super().changelist_view(request, {"causes_url": causes_url})

    @admin.display(description=gettext_lazy("time"))
    def died(self, row: FailedEvent) -> str:
        return show_time(row.updated_at)

    @admin.action(description=gettext_lazy("Replay selected dead letters"), permissions=["replay"])
    def replay(self, request: HttpRequest, rows: Rows) -> HttpResponse | None:
        return self.confirm_then(
            request,
            rows,
            partial(dead_letters.replay, out_of_order=_confirms_disorder(request)),
            time_column="updated_at",
            question=_(
                "Dead letters to replay: %(count)s. They run in their original order, "
                "and only in the group where they failed."
            ),
            done=_("Dead letters replayed: %(count)d."),
            warning=_order_warning,
        )

    @admin.action(
        description=gettext_lazy("Discard selected dead letters"), permissions=["discard"]
    )
    def discard(self, request: HttpRequest, rows: Rows) -> HttpResponse | None:
        return self.confirm_then(
            request,
            rows,
            dead_letters.discard,
            time_column="updated_at",
            question=_("Dead letters to discard: %(count)s. Their group will never apply them."),
            done=_("Dead letters discarded: %(count)d."),
        )

    def details(self, request: HttpRequest, row: FailedEvent) -> dict[str, Any]:
        details = super().details(request, row)
        if row.line is not None:
            details["facts"].insert(1, (_("Order"), _("Later events of its key wait for it.")))
        return details | {
            "warning": _order_warning(self.get_queryset(request).filter(id=row.id)),
            "edit_url": self.may(request, "edit") and self.row_url(row, "edit"),
        }

    def _causes_view(self, request: HttpRequest) -> HttpResponse:
        rows = self.get_queryset(request).defer(None)
        scope = {
            name: request.GET[name].replace("\0", "")
            for name in ("stream", "group")
            if name in request.GET
        }
        if "group" in scope:
            rows = dead_letters.of_group(rows, scope.pop("group"))
        causes = list(dead_letters.causes(rows.filter(**scope))[:MOST_CAUSES])
        errors = dict(rows.filter(id__in=[c["example"] for c in causes]).values_list("id", "error"))
        for cause in causes:
            cause["group"] = registry.shown_name(cause["stream"], cause["group"])
            query = {name: cause[name] for name in ("stream", "group", "cause")}
            cause["url"] = self.url("deadletter", database=request.GET.get("database"), **query)
            cause["error"] = shorten(errors.get(cause["example"], "").partition("\n")[0], 160)
            cause["first"], cause["last"] = show_time(cause["first"]), show_time(cause["last"])
        buttons = [(name, self.button_labels[name]) for name in self.get_actions(request)]
        return self.render(
            request, "causes", _("Dead letters by cause"), causes=causes, buttons=buttons
        )

    def _edit_view(self, request: HttpRequest, row_id: int) -> HttpResponse:
        row = self.find_row(request, row_id)
        back = redirect(self.url("deadletter", database=request.GET.get("database")))
        if row is None:
            return back
        text, error = payloads.as_text(mask(payloads.content(row.stream, row.entry()))), ""
        if request.method == "POST":
            text = request.POST.get("payload", "")
            try:
                dead_letters.edit_and_replay(
                    row, text, actor(request), out_of_order=_confirms_disorder(request)
                )
            except Refused as refusal:
                error = str(refusal)
            else:
                self.message_user(request, _("The edited event was replayed."), messages.SUCCESS)
                return back
        warning = _order_warning(self.get_queryset(request).filter(id=row.id))
        title = _("Edit and replay %(event)s") % {"event": shorten(printable(str(row)), 120)}
        return self.render(
            request,
            "edit",
            title,
            payload=text,
            error=error,
            warning=warning,
            may_overtake=bool(warning),
            back_url=self.row_url(row),
        )


class RetryingAdmin(FailureAdmin):
    list_display = ("subject", "type", "stream_and_group", "summary", "attempts", "next_attempt")
    actions = ("run_now", "cancel")
    button_labels = {
        "run_now": gettext_lazy("Run now"),
        "cancel": gettext_lazy("Move to dead letters"),
    }

    def has_run_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "run")

    def has_cancel_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "cancel")

    def get_queryset(self, request: HttpRequest) -> Rows:
        return super().get_queryset(request).filter(state=FailedEvent.State.WAITING)

    @admin.display(description=gettext_lazy("next attempt"))
    def next_attempt(self, row: FailedEvent) -> str:
        if row.run:
            return _("running on %(worker)s") % {"worker": row.owner}
        if row.waits_for == row.Wait.RATE:
            return _("in its turn, under the handler's rate")
        if row.waits_for == row.Wait.BREAKER:
            return _("when the handler's breaker closes")
        if row.waits_for == row.Wait.NEWER_WORKER:
            return _("when a worker with newer code runs")
        if row.due_at and row.due_at < row.created_at:
            return _("now")
        if row.waits_for in (row.Wait.SNOOZE, row.Wait.DEBOUNCE):
            why = _("snoozed") if row.waits_for == row.Wait.SNOOZE else _("debounced")
            return f"{show_time(row.due_at)} ({why})"
        return show_time(row.due_at) or _("behind an earlier event of its key")

    def details(self, request: HttpRequest, row: FailedEvent) -> dict[str, Any]:
        details = super().details(request, row)
        details["facts"].insert(1, (_("Next attempt"), self.next_attempt(row)))
        return details

    @admin.action(description=gettext_lazy("Run selected events now"), permissions=["run"])
    def run_now(self, request: HttpRequest, rows: Rows) -> HttpResponse | None:
        return self.confirm_then(
            request,
            rows,
            waiting.retry_now,
            time_column="created_at",
            question=_(
                "Events to run now: %(count)s. One that waits for its key, a rate, a breaker "
                "or a debounce keeps its place."
            ),
            done=_("Events now due: %(count)d."),
        )

    @admin.action(description=gettext_lazy("Cancel selected retries"), permissions=["cancel"])
    def cancel(self, request: HttpRequest, rows: Rows) -> HttpResponse | None:
        return self.confirm_then(
            request,
            rows,
            waiting.cancel_retries,
            time_column="created_at",
            question=_(
                "Retries to cancel: %(count)s. They become dead letters, unless they are running. "
                "A dead letter may hold up its key until you replay or discard it."
            ),
            done=_("Events moved to the dead letters: %(count)d."),
        )
