"""Tracking never changes a write: seeded writes go to a tracked model and to its untracked twin."""

import math
import os
import random
from contextlib import nullcontext

import pytest
from django.db import connection, transaction
from django.db.models import Case, Count, Exists, F, Max, OuterRef, Q, Subquery, Value, When, Window
from django.db.models.functions import Concat, RowNumber

from streams_app import muted
from streams_app.core.chunks import in_chunks
from streams_app.models import OutboxEvent
from streams_app.testing import published
from streams_app.tracking import updates
from tests.probe.fields import Vector
from tests.probe.models import Note, Owner, PlainTwin, TrackedTwin

ROWS, WRITES = 14, 100
SEEDS = int(os.environ.get("TEST_TWIN_SEEDS", 2 * WRITES))
VALUES = {
    "code": [None, "c1", "c2", "new", "far too long for it"],
    "n": [0, 1, 7, 95, None, "seven", 2**70],
    "flag": [True, False],
    "ratio": [None, 0.5, math.nan, math.inf],
    "document": [None, {"a": 1}, {"a": True}, [[]], "text", {"a": {1, 2}}],
    "secret": [None, "hunter2", "other"],
    "vector": [None, Vector("1,2"), Vector("3")],
    "owner_id": [None, 1, 2, 99],
}


def step(rng, model, rows):
    """One more call in a chain of queryset methods."""
    n, by = rng.randrange(8), rng.choice(["id", "-id", "n", "owner__name"])
    rank = Window(RowNumber(), partition_by="owner", order_by=rng.choice(["id", "-id"]))
    peers = model.objects.filter(owner=OuterRef("owner"), n__gt=OuterRef("n"))
    return rng.choice(
        [
            lambda: rows.filter(n__gte=n),
            lambda: rows.exclude(Q(flag=True) | Q(code=None)),
            lambda: rows.filter(owner__name__in=["o1", "o2"]),
            lambda: rows.filter(Q(owner__note__isnull=False) | Q(n=n)),
            lambda: rows.filter(owner__name__startswith="o").annotate(rank=rank).filter(rank__gt=1),
            lambda: rows.annotate(place=rank).filter(place__lte=2),
            lambda: rows.annotate(notes=Count("owner__note")).filter(notes__gt=1),
            lambda: rows.filter(Exists(peers)),
            lambda: rows.filter(pk__in=model.objects.order_by("-n", "id").values("pk")[:5]),
            lambda: rows.annotate(next=F("n") + 1),
            lambda: rows.order_by(by, "id"),
            lambda: rows.reverse(),
            lambda: rows.distinct(),
            lambda: rows.select_for_update(),
            lambda: rows.extra(where=["n %% 2 = %s"], params=[n % 2]),
            lambda: rng.choice([rows[:3], rows.none(), rows.values("n"), rows.union(rows)]),
        ]
    )()


def constants(rng, count):
    """Mostly the first few values of each list, which are valid."""
    names = rng.sample(sorted(VALUES), count)
    return {name: rng.choice(VALUES[name][: rng.choice([3, 3, 9])]) for name in names}


def assignments(rng, model):
    top = model.objects.annotate(one=Value(1)).values("one").annotate(top=Max("n")).values("top")
    computed = [
        {"n": F("n") + rng.choice([1, 85])},
        {"n": F("next")},
        {"n": Subquery(top) + 1},
        {"n": Max("n")},
        {"n": F("owner__id")},
        {"id": F("id") + rng.choice([1, 100])},
        {"code": Concat(Value("x"), F("id"), output_field=model._meta.get_field("code"))},
        {"flag": Case(When(n__gt=3, then=True), default=False)},
        {"nothing": 1},
    ]
    return rng.choice([*computed, *(constants(rng, rng.randint(1, 2)) for _ in range(9))])


def write(rng, model):
    rows = model.objects.all()
    for _ in range(rng.randrange(4)):
        rows = step(rng, model, rows)
    new = [model(id=rng.randrange(ROWS + 9), **constants(rng, 2)) for _ in range(rng.randint(1, 4))]
    fields = rng.sample(["n", "flag", "ratio", "secret", "vector", "code"], 2)
    target = rng.choice([["id"], ["code"]])
    target = target if connection.features.supports_update_conflicts_with_target else None
    upsert = {"update_conflicts": True, "update_fields": fields, "unique_fields": target}
    conflicts = rng.choice([{}, {"ignore_conflicts": True}, upsert, upsert])
    return rng.choice(
        [
            *[lambda: rows.update(**assignments(rng, model))] * 6,
            *[lambda: [row.pk for row in model.objects.bulk_create(new, **conflicts)]] * 3,
            lambda: rows.bulk_update(new, fields),
            lambda: new[0].save(update_fields=rng.choice([None, fields])),
            lambda: rows.delete()[0],
        ]
    )()


def stored(model):
    """By ID, as the columns hold it. A sealed value is compared without its noise."""
    names = ["code", "n", "flag", "ratio", "document", "secret", "vector", "owner"]
    rows = {row.pop("id"): row for row in model.objects.values("id", *names)}
    return {str(pk): comparable(row) for pk, row in rows.items()}


def comparable(row):
    return {name: repr(getattr(value, "text", value)) for name, value in row.items()}


def as_python(data):
    convert = {
        "ratio": lambda value: value and float(value),
        "secret": lambda value: value and bytes.fromhex(value.split(":")[1]).decode(),
    }
    return comparable({name: convert.get(name, lambda v: v)(value) for name, value in data.items()})


def attempt(seed, model):
    """What the write returned or raised, and whether its transaction could go on."""
    rng, result, usable = random.Random(seed), None, True
    try:
        with transaction.atomic() if rng.random() < 0.5 else nullcontext():
            try:
                result = write(rng, model)
            except Exception as error:
                result = type(error).__name__
                print(seed, model.__name__, repr(error))
            usable = False
            usable = Owner.objects.exists()
    except Exception as error:
        return result, usable, usable and type(error).__name__
    return result, usable, None


def start_again():
    with muted():
        for model in (TrackedTwin, PlainTwin):
            model.objects.all().delete()
            model.objects.bulk_create(
                model(
                    id=n,
                    code=f"c{n}",
                    n=n % 8,
                    flag=n % 3 == 0,
                    secret="hunter2",
                    vector=Vector("3"),
                    owner_id=n % 4 or None,
                )
                for n in range(ROWS)
            )
    OutboxEvent.objects.all().delete()


@pytest.mark.parametrize("first_seed", range(0, SEEDS, WRITES))
def test_rows_result_error_and_atomicity_match_and_the_events_are_the_difference(
    world, monkeypatch, first_seed
):
    monkeypatch.setattr(updates, "CHUNK", 4)
    monkeypatch.setattr(in_chunks, "__defaults__", (4,))
    owners = Owner.objects.bulk_create(Owner(id=n, name=f"o{n}") for n in (1, 2, 3))
    Note.objects.bulk_create(Note(owner=owners[n % 2]) for n in range(3))
    start_again()
    before, changing = stored(TrackedTwin), 0
    for seed in range(first_seed, first_seed + WRITES):
        assert (seed, attempt(seed, TrackedTwin)) == (seed, attempt(seed, PlainTwin))
        after = stored(TrackedTwin)
        assert (seed, after) == (seed, stored(PlainTwin))
        replayed, events = dict(before), published("twin.*")
        for event in events:
            old, new = replayed.pop(event.key, None), as_python(event.data)
            kind = "deleted" if event.type == "twin.deleted" else "updated" if old else "created"
            assert (seed, event.type) == (seed, f"twin.{kind}")
            if kind == "updated":
                changed = {name: value for name, value in old.items() if new[name] != value}
                assert (seed, as_python(event.previous)) == (seed, changed) and changed
            if kind != "deleted":
                replayed[event.key] = new
        assert (seed, replayed, len({e.key for e in events})) == (seed, after, len(events))
        if events:
            changing += 1
            start_again()
    assert changing > WRITES / 5
