"""What happened to order 10086?"""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext as _

from streams_app.admin.base import PAGE_TIMEOUT, StreamsAdmin, show_business_id, show_time
from streams_app.broker import Broker
from streams_app.core.text import printable, shorten
from streams_app.models import FailedEvent, OutboxEvent
from streams_app.operations.timeline import MOST_EVENTS, Outcome, Story, Timeline

_PAGE_FOR_STATE: dict[str, str] = {
    FailedEvent.State.DEAD: "deadletter",
    FailedEvent.State.WAITING: "failedevent",
}


class TimelineAdmin(StreamsAdmin):
    def get_urls(self) -> list[URLPattern]:
        return [self.route("", self._timeline_view, "changelist")]

    def _timeline_view(self, request: HttpRequest) -> HttpResponse:
        term = request.GET.get("q", "")
        context: dict[str, Any] = {"term": term}
        if term.strip():
            with Broker(PAGE_TIMEOUT) as broker:
                timeline = Timeline(broker, term)
            context["stories"] = [self._story(request, story) for story in timeline.stories]
            context |= {"redis_error": timeline.redis_error, "cut_to": timeline.cut and MOST_EVENTS}
        return self.render(request, "timeline", _("Timeline"), **context)

    def _link(self, request: HttpRequest, model: str, row: Any) -> str:
        return self.url_if_allowed(request, model, "change", row.id, database=row._state.db)

    def _story(self, request: HttpRequest, story: Story) -> dict[str, Any]:
        row = story.outbox
        sent = ""
        if row is not None:
            sent = (
                show_time(row.sent_at)
                if row.state == OutboxEvent.State.SENT
                else row.get_state_display()
            )
            sent += f" ({show_time(row.time)})" if row.state == OutboxEvent.State.SCHEDULED else ""
        return {
            "stream": story.stream,
            "type": printable(story.type) or _("(no type)"),
            "business_id": show_business_id(story.business_id, row.event_id if row else ""),
            "url": row and self._link(request, "outboxevent", row),
            "committed": row and show_time(row.created_at),
            "sent": sent,
            "outcomes": [self._outcome(request, *item) for item in story.outcomes.items()],
            "unsubscribed": ", ".join(sorted(story.unsubscribed)),
        }

    def _outcome(self, request: HttpRequest, group: str, outcome: Outcome) -> dict[str, Any]:
        page = _PAGE_FOR_STATE.get(outcome.kind) if outcome.failed else None
        return {
            "group": group,
            "kind": outcome.kind,
            "text": shorten(outcome.text, 140),
            "time": show_time(outcome.time),
            "url": page and self._link(request, page, outcome.failed),
        }
