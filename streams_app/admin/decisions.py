"""Ask before an action, and then act on no more than was asked about."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from django.contrib import messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db import DatabaseError
from django.db.models import Max, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.translation import gettext as _

from streams_app.admin.base import actor, is_number, show_row, way_back
from streams_app.admin.tables import TableAdmin
from streams_app.core import clock
from streams_app.core.outages import describe
from streams_app.errors import Refused
from streams_app.operations.actions import Action
from streams_app.operations.selection import Rows

logger = logging.getLogger("streams_app")
SAMPLE = 10


def interrupted(error: Exception) -> str:
    logger.error("An operator action was interrupted: %s", describe(error))
    text = _("The action stopped: %(reason)s. Operator actions shows how far it came.")
    return text % {"reason": describe(error).rstrip(".")}


@dataclass(frozen=True, kw_only=True)
class Decision:
    name: str
    operation: Callable[[Rows, str], Action]
    question: str
    done: str
    """Both take the count."""
    awaited: Callable[[Action], Sequence[str]] = lambda action: ()
    spares: Callable[[int], Q] = lambda as_of: Q()
    """The rows that it takes even if they have changed since the question."""
    cautions: Callable[[Rows], dict[str, Any]] = lambda rows: {}


class DecidingAdmin(TableAdmin):
    changed_column = "updated_at"

    # Django looks these up for the `permissions` of an action.

    def has_run_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "run")

    def has_cancel_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "cancel")

    def has_replay_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "replay")

    def has_discard_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "discard")

    def decide(self, request: HttpRequest, rows: Rows, decision: Decision) -> HttpResponse:
        back, as_of = way_back(request, request.get_full_path()), request.POST.get("as_of", "")
        if not is_number(as_of):
            return self._ask(request, rows, decision, back)
        unchanged = Q(**{f"{self.changed_column}__lte": int(as_of)}) | decision.spares(int(as_of))
        try:
            action = decision.operation(rows.filter(unchanged), actor(request))
        except (Refused, DatabaseError) as error:
            self.message_user(request, interrupted(error), messages.ERROR)
            return redirect(back)
        asked = request.POST.get("count", "")
        if is_number(asked):
            missing = max(int(asked) - action.count - action.left.total(), 0)
            text = _("They changed after you were asked: a worker or an operator was quicker.")
            action.leave(text, missing)
        self.tell(request, action, decision.done, decision.awaited(action))
        return redirect(back)

    def _ask(self, request: HttpRequest, rows: Rows, decision: Decision, back: str) -> HttpResponse:
        # Read first, so that whatever the action can take is also counted and described below.
        newest = rows.aggregate(newest=Max(self.changed_column))["newest"]
        if not (count := rows.count()):
            text = _("None of them is waiting for this decision any longer.")
            self.message_user(request, text, messages.WARNING)
            return redirect(back)
        hidden = [(ACTION_CHECKBOX_NAME, pk) for pk in request.POST.getlist(ACTION_CHECKBOX_NAME)]
        hidden += [
            ("action", decision.name),
            ("index", "0"),
            ("select_across", request.POST.get("select_across", "0")),
            ("as_of", str(clock.to_instant(newest) if newest else 0)),
            ("count", str(count)),
            ("next", back),
        ]
        return self.render(
            request,
            "confirm",
            _("Are you sure?"),
            question=decision.question % {"count": f"{count:,}"},
            sample=[show_row(row) for row in rows[:SAMPLE]],
            more=count - SAMPLE,
            hidden=hidden,
            label=self.button_labels[decision.name],
            next=back,
            **self.describe(rows, count) | decision.cautions(rows),
        )

    def describe(self, rows: Rows, count: int) -> dict[str, Any]:
        """More for the question's page."""
        return {}
