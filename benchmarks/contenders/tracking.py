"""`track` beside django-simple-history and django-pghistory, all in one process."""

import resource
from functools import partial
from io import StringIO
from typing import Any

import pgtrigger
from django.core.management import call_command
from django.db.models import F

from benchmarks import timing
from benchmarks.audited.models import HistoryAccount, TriggerAccount
from benchmarks.models import PlainAccount, TrackedAccount

MODELS = {"plain": PlainAccount, "tracked": TrackedAccount, "pghistory": TriggerAccount}


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def single_rows(count: int) -> dict[str, float]:
    pgtrigger.install()
    return timing.single_rows(MODELS | {"simple_history": HistoryAccount}, count)


def _bulk_costs(name: str, model: Any, count: int) -> dict[str, float]:
    rows, new = model.objects, [model() for _ in range(count)]
    costs = {f"{name} bulk_create": timing.seconds(lambda: rows.bulk_create(new, 1000))}
    memory = _peak_megabytes()
    costs[f"{name} update"] = timing.seconds(lambda: rows.update(balance=F("balance") + 1))
    if model is TrackedAccount:
        costs["update memory"] = _peak_megabytes() - memory
        command = ("stream_backfill", "accounts", model._meta.label)
        backfill = partial(call_command, *command, stdout=StringIO())
        costs["backfill"] = count / timing.seconds(backfill)
    return costs | {f"{name} delete all": timing.seconds(rows.all().delete)}


def many_rows(count: int) -> dict[str, float]:
    """Seconds. django-simple-history does not see these writes."""
    pgtrigger.install()
    each = [_bulk_costs(name, model, count) for name, model in MODELS.items()]
    return {figure: value for costs in each for figure, value in costs.items()}
