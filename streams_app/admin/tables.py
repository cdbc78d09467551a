"""Lists and detail pages for our tables, on any database alias and at any size."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, ClassVar

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.options import IncorrectLookupParameters
from django.core.paginator import Paginator
from django.db.models import Max
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from streams_app.admin.base import StreamsAdmin, actor, show_business_id
from streams_app.core import clock
from streams_app.core.declarations import registry
from streams_app.core.text import printable, shorten
from streams_app.db import registration
from streams_app.db.aliases import candidate_aliases, home_alias, outbox_aliases
from streams_app.errors import Refused
from streams_app.operations.dead_letters import Rows, about, of_group
from streams_app.operations.status import all_streams

MOST_COUNTED = 10_000


def chosen_alias(request: HttpRequest) -> str:
    alias = request.GET.get("database")
    return alias if alias in candidate_aliases() and alias in outbox_aliases() else home_alias()


class CappedPaginator(Paginator):  # type: ignore[type-arg]
    """Counting a million rows takes longer than showing them is worth."""

    @cached_property
    def count(self) -> int:  # type: ignore[override]
        rows: Any = self.object_list
        return int(rows.order_by().values("id")[:MOST_COUNTED].count())


class ValueFilter(admin.SimpleListFilter):
    """Filters on one column. It applies even to a value that is not among its choices, since an
    action on "all that match" must never widen to all."""

    def values(self, rows: Rows) -> Iterable[str]:
        return rows.order_by(self.column).values_list(self.column, flat=True).distinct()[:30]

    @property
    def column(self) -> str:
        return str(self.parameter_name)

    def has_output(self) -> bool:
        return True

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        values = {*self.values(model_admin.get_queryset(request)), self.value() or ""} - {""}
        return [(value, shorten(printable(value), 60)) for value in sorted(values)]

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        value = self.value()
        if value is not None and "\0" in value:
            return queryset.none()
        return queryset if value is None else queryset.filter(**{self.column: value})


class StreamFilter(ValueFilter):
    title, parameter_name = gettext_lazy("stream"), "stream"

    def values(self, rows: Rows) -> Iterable[str]:
        return all_streams()


class GroupFilter(ValueFilter):
    title, parameter_name = gettext_lazy("group"), "group"

    def values(self, rows: Rows) -> Iterable[str]:
        return registration.shown_names()

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        name = self.value()
        return (
            of_group(queryset, name)
            if name and "\0" not in name
            else super().queryset(request, queryset)
        )


class TypeFilter(ValueFilter):
    title, parameter_name = gettext_lazy("type"), "type"


class CauseFilter(ValueFilter):
    title, parameter_name = gettext_lazy("cause"), "cause"


class RecentFilter(admin.SimpleListFilter):
    title, parameter_name = gettext_lazy("time"), "hours"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("1", _("Last hour")), ("24", _("Last 24 hours")), ("168", _("Last 7 days"))]

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        hours = self.value()
        if hours is None:
            return queryset
        if not hours.isdecimal() or len(hours) > 5:
            raise IncorrectLookupParameters
        return queryset.filter(updated_at__gte=clock.now() - int(hours) * 3600 * clock.SECOND)


class DatabaseFilter(admin.SimpleListFilter):
    """Shown only with several databases. `get_queryset` does the choosing."""

    title, parameter_name = gettext_lazy("database"), "database"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        aliases = outbox_aliases()
        return [(alias, alias) for alias in aliases] if len(aliases) > 1 else []

    def choices(self, changelist: Any) -> Any:
        for choice in list(super().choices(changelist))[1:]:
            yield {**choice, "selected": choice["display"] == (self.value() or home_alias())}

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        return queryset


class TableAdmin(StreamsAdmin):
    change_list_template = "admin/streams_app/list.html"
    list_display_links = None
    list_per_page = 50
    ordering: ClassVar[Any] = ("-id",)
    search_fields: ClassVar[Any] = ("business_id",)
    search_help_text = gettext_lazy("A whole business ID or key")
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    sortable_by = ()
    large_columns: tuple[str, ...] = ()

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("", self.changelist_view, "changelist"),
            self.route("<int:row_id>/change/", self._detail_view, "change"),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        title = str(self.opts.verbose_name_plural).capitalize()
        context = {"title": title, "most_counted": MOST_COUNTED, **(extra_context or {})}
        context["capped"] = self.paginator is CappedPaginator
        return super().changelist_view(request, context)

    def get_queryset(self, request: HttpRequest) -> Rows:
        return super().get_queryset(request).using(chosen_alias(request)).defer(*self.large_columns)

    def get_search_results(self, request: HttpRequest, queryset: Rows, search_term: str) -> Any:
        return queryset.filter(about(search_term)) if search_term.strip() else queryset, False

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        """Django would filter on any column, and so let a masked value be guessed."""
        return lookup in {
            "state__exact",
            *(getattr(f, "parameter_name", f) for f in self.list_filter),
        }

    def row_url(self, row: Any, name: str = "change") -> str:
        alias = None if row._state.db == home_alias() else row._state.db
        return self.url(str(self.opts.model_name), name, row.id, database=alias)

    @admin.display(description=gettext_lazy("business ID"))
    def subject(self, row: Any) -> str:
        text = show_business_id(row.business_id, row.event_id)
        text = text or _("entry %(id)s") % {"id": row.entry_id}
        return format_html('<a href="{}">{}</a>', self.row_url(row), text)

    @admin.display(description=gettext_lazy("group"))
    def stream_and_group(self, row: Any) -> str:
        return registry.label(row.stream, row.group)

    def find_row(self, request: HttpRequest, row_id: int) -> Any:
        row = self.get_queryset(request).defer(None).filter(id=row_id).first()
        if row is None:
            text = _("It is no longer among the %(rows)s.") % {
                "rows": self.opts.verbose_name_plural
            }
            self.message_user(request, text, messages.WARNING)
        return row

    def _detail_view(self, request: HttpRequest, row_id: int) -> HttpResponse:
        row = self.find_row(request, row_id)
        list_url = self.url(str(self.opts.model_name), database=request.GET.get("database"))
        if row is None:
            return redirect(list_url)
        buttons = [(name, self.button_labels[name]) for name in self.get_actions(request)]
        term = getattr(row, "key", "") or getattr(row, "business_id", "")
        return self.render(
            request,
            "detail",
            shorten(printable(str(row)), 120),
            row=row,
            buttons=buttons,
            action_url=list_url,
            timeline_url=term and self.url_if_allowed(request, "timeline", q=term),
            **self.details(request, row),
        )

    button_labels: dict[str, Any] = {}

    def details(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        """`facts` and `blocks` are lists of (label, text)."""
        raise NotImplementedError

    def confirm_then(
        self,
        request: HttpRequest,
        rows: Rows,
        operation: Callable[[Rows, str], int],
        *,
        time_column: str,
        question: str,
        done: str,
        warning: Callable[[Rows], str] | None = None,
    ) -> HttpResponse | None:
        """Ask first, then act on no more than the rows that were there when we asked."""
        as_of = request.POST.get("as_of", "")
        if as_of.isdecimal() and len(as_of) < 19:
            try:
                count = operation(
                    rows.filter(**{f"{time_column}__lte": int(as_of)}), actor(request)
                )
                self.message_user(
                    request,
                    done % {"count": count},
                    messages.SUCCESS if count else messages.WARNING,
                )
            except Refused as error:
                self.message_user(request, str(error), messages.ERROR)
            return None
        action = request.POST.getlist("action")[int(request.POST.get("index", 0))]
        count, sample = rows.count(), list(rows[:10])
        hidden = [(ACTION_CHECKBOX_NAME, pk) for pk in request.POST.getlist(ACTION_CHECKBOX_NAME)]
        hidden += [
            ("action", action),
            ("index", "0"),
            ("select_across", request.POST.get("select_across", "0")),
        ]
        newest = rows.aggregate(newest=Max(time_column))["newest"]
        return self.render(
            request,
            "confirm",
            _("Are you sure?"),
            question=question % {"count": f"{count:,}"},
            warning=(caution := warning(rows) if warning else ""),
            may_overtake=bool(caution),
            sample=[shorten(printable(str(row)), 120) for row in sample],
            more=count - len(sample),
            hidden=[*hidden, ("as_of", str(clock.to_instant(newest) if newest else 0))],
            label=self.button_labels[action],
        )
