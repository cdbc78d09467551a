"""The pending entries list."""

import re
from typing import Any

from django import forms
from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from streams_app.admin.base import PAGE_TIMEOUT, StreamsAdmin, actor, show_payload
from streams_app.broker import Broker
from streams_app.broker.groups import RELEASED
from streams_app.core.text import printable, shorten
from streams_app.db import catalog
from streams_app.errors import BrokerError, Refused
from streams_app.operations import health, payloads, pending
from streams_app.operations.pending import Address, Pending
from streams_app.operations.status import all_streams

_ADDRESS = re.compile(r"(\S+) (-?\d{1,3}) (\d{1,19}-\d{1,19}) (.*)", re.DOTALL)


def _write_address(address: Address) -> str:
    return f"{address.stream} {address.partition} {address.entry_id} {address.group}"


def _read_address(text: str) -> Address | None:
    found = _ADDRESS.fullmatch(text)
    return Address(found[1], int(found[2]), found[4], found[3]) if found else None


class FilterForm(forms.Form):
    stream = forms.ChoiceField(label=gettext_lazy("Stream"), required=False)
    group = forms.CharField(label=gettext_lazy("Group"), required=False)
    consumer = forms.CharField(label=gettext_lazy("Consumer"), required=False)
    idle = forms.FloatField(
        label=gettext_lazy("Idle for at least (s)"), required=False, min_value=0, max_value=1e9
    )

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        streams: Any = self.fields["stream"]
        streams.choices = [("", _("All")), *((name, name) for name in all_streams())]


class PendingEntryAdmin(StreamsAdmin):
    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("", self._list_view, "changelist"),
            self.route("entry/", self._entry_view, "entry"),
        ]

    def _row(self, entry: Pending, workers: Any) -> dict[str, Any]:
        address, info, message = entry.address, entry.info, entry.message
        unreadable = _("(undecodable)") if info.entry.fields else _("(deleted from the stream)")
        live = workers.get((address.stream, address.group), {})
        return {
            "address": address,
            "url": self.url("pendingentry", "entry", at=_write_address(address)),
            "type": printable(message.type) if message else unreadable,
            "business_id": shorten(printable(message.business_id), 60) if message else "",
            "consumer": printable(info.consumer),
            "alive": info.consumer.partition("#")[0] in live,
            "idle": "-" if info.consumer == RELEASED else health.duration(info.idle),
            "deliveries": info.deliveries,
        }

    def _list_view(self, request: HttpRequest) -> HttpResponse:
        form = FilterForm(request.GET)
        after = _read_address(request.GET.get("after", ""))
        context: dict[str, Any] = {"form": form}
        if form.is_valid():
            filters = {name: value for name, value in form.cleaned_data.items() if value}
            try:
                with Broker(PAGE_TIMEOUT) as broker:
                    entries, more = pending.page(broker, after=after, **filters)
            except BrokerError as error:
                context["redis_error"] = str(error)
            else:
                workers = catalog.live_workers()
                context["rows"] = [self._row(entry, workers) for entry in entries]
                context["first_url"] = after and self.url("pendingentry", **filters)
                if more:
                    last = _write_address(entries[-1].address)
                    context["next_url"] = self.url("pendingentry", after=last, **filters)
        return self.render(request, "pending", _("Pending entries"), **context)

    def _entry_view(self, request: HttpRequest) -> HttpResponse:
        address = _read_address(request.GET.get("at", ""))
        if address is None:
            raise Http404
        try:
            with Broker(PAGE_TIMEOUT) as broker:
                if request.method != "POST":
                    return self._show(request, pending.find(broker, address))
                self._act(request, broker, address)
        except (Refused, BrokerError) as error:
            self.message_user(request, str(error), messages.WARNING)
        return redirect(self.url("pendingentry"))

    def _act(self, request: HttpRequest, broker: Broker, address: Address) -> None:
        verb = request.POST.get("action", "")
        if verb not in ("release", "bury") or not self.may(request, verb):
            raise PermissionDenied
        if verb == "release":
            pending.release(broker, address, actor(request))
            text = _("Released %(entry)s. A live worker takes it within a second.")
        else:
            pending.move_to_dead_letters(broker, address, actor(request))
            text = _("%(entry)s is now a dead letter, unless it had already been handled.")
        self.message_user(request, text % {"entry": address.entry_id}, messages.SUCCESS)

    def _show(self, request: HttpRequest, entry: Pending) -> HttpResponse:
        row, address = self._row(entry, catalog.live_workers()), entry.address
        labels = {"release": _("Release to live workers"), "bury": _("Move to dead letters")}
        warning = _(
            "Its worker is alive and may be running it. Neither action stops a running handler."
        )
        facts = [
            (_("Group"), printable(address.label)),
            (_("Type"), row["type"]),
            (_("Business ID"), row["business_id"]),
            (_("Consumer"), row["consumer"]),
            (_("Idle"), row["idle"]),
            (_("Deliveries"), str(row["deliveries"])),
        ]
        return self.render(
            request,
            "detail",
            _("Pending entry %(entry)s") % {"entry": address.entry_id},
            facts=facts,
            blocks=[(_("Data"), show_payload(payloads.content(address.stream, entry.info.entry)))],
            warning=warning if row["alive"] else "",
            buttons=[(verb, label) for verb, label in labels.items() if self.may(request, verb)],
            action_url=row["url"],
            timeline_url=entry.message
            and self.url_if_allowed(request, "timeline", q=entry.message.key),
        )
