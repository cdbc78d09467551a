import pickle
import tracemalloc

import pytest
from django.contrib.auth.models import Group, Permission
from django.db import connection
from django.db.models import Avg, F, Func, Max, QuerySet, Subquery, UUIDField, Value
from django.db.models.functions import Now
from django.test.utils import CaptureQueriesContext

from streams_app import muted
from streams_app.models import OutboxEvent
from streams_app.testing import published
from tests.probe.models import Item, Owner, Page, Record, Seat

pytestmark = pytest.mark.django_db


def stock_up(count, **values):
    with muted():
        Item.objects.bulk_create(Item(code=str(n), stock=n, **values) for n in range(count))


def seen():
    return sorted((event.type.partition(".")[2], event.key) for event in published())


@pytest.fixture(params=["as it is", "without RETURNING"])
def inserts(request, monkeypatch):
    """MySQL, unlike MariaDB, cannot return the rows of an INSERT."""
    if request.param != "as it is":
        if connection.vendor != "mysql":
            pytest.skip("needs the MySQL backend")
        for feature in ("can_return_rows_from_bulk_insert", "can_return_columns_from_insert"):
            monkeypatch.setitem(connection.features.__dict__, feature, False)


def test_update_publishes_only_rows_that_changed_and_works_with_the_users_queryset():
    stock_up(4)
    assert Item.objects.cheap().filter(stock__lt=3).update(stock=1) == 3
    assert [(e.key, e.previous["stock"]) for e in published()] == [("0", 0), ("2", 2)]


def test_bulk_update():
    stock_up(3)
    items = list(Item.objects.order_by("id"))
    items[1].status = "sold"
    assert Item.objects.bulk_update(items, ["status"]) == 3
    assert seen() == [("sold", "1"), ("updated", "1")]


def test_bulk_create(inserts):
    Item.objects.bulk_create([Item(code="a"), Item(id=900_000, code="b", price="1.239")])
    records = Record.objects.bulk_create([Record()])
    assert seen() == sorted([("created", "a"), ("created", "b"), ("created", str(records[0].id))])
    assert {event.data["price"] for event in published("item.*")} == {"1.00", "1.24"}


def test_bulk_create_ignoring_conflicts(inserts):
    stock_up(1)
    taken = Item.objects.get().pk
    rows = [
        Item(code="0"),
        Item(code="a"),
        Item(code="a"),
        Item(id=taken, code="b"),
        Item(code=None),
    ]
    Item.objects.bulk_create(rows, ignore_conflicts=True)
    Item.objects.bulk_create([Item(code="a")], ignore_conflicts=True)
    assert seen() == [("created", str(Item.objects.get(code=None).pk)), ("created", "a")]


def test_bulk_create_updating_conflicts(inserts):
    stock_up(2)
    target = ["code"] if connection.features.supports_update_conflicts_with_target else None
    rows = [Item(code=code, stock=1) for code in ("0", "1", "new", None)]
    Item.objects.bulk_create(
        rows, update_conflicts=True, update_fields=["stock"], unique_fields=target
    )
    without_code = str(Item.objects.get(code=None).pk)
    assert seen() == [("created", without_code), ("created", "new"), ("updated", "0")]


def test_composite_primary_keys():
    Seat.objects.bulk_create(Seat(line=n // 30, number=n % 30) for n in range(600))
    assert Seat.objects.update(taken=True) == 600
    Seat.objects.filter(line=1, number=2).delete()
    Seat(line=1, number=2).save()
    assert [event.type for event in published() if event.key == "1:2"] == [
        "seat.created",
        "seat.updated",
        "seat.deleted",
        "seat.created",
    ]
    assert len(published()) == 1202


def test_chunks_do_not_change_what_an_update_means():
    if connection.vendor == "mysql" and not connection.mysql_is_mariadb:
        pytest.skip("MySQL lets no UPDATE select from its own table")
    stock_up(1200)
    whole = Item.objects.annotate(one=Value(1)).values("one")
    average = Subquery(whole.annotate(mean=Avg("stock")).values("mean"))
    assert Item.objects.filter(stock__lt=average).update(stock=0) == 600
    if connection.vendor == "postgresql":
        highest = Subquery(whole.annotate(top=Max("stock")).values("top"))
        Item.objects.update(stock=highest + 1)
        assert set(Item.objects.values_list("stock", flat=True)) == {1200}


def test_filters_with_joins_annotations_and_reversed_order():
    stock_up(1100, owner=Owner.objects.create(name="o"))
    rows = (
        Item.objects.filter(owner__name="o")
        .annotate(next=F("stock") + 1)
        .order_by("stock")
        .reverse()
    )
    assert rows.update(stock=F("next")) == 1100
    assert sorted(event.data["stock"] for event in published()) == list(range(1, 1101))
    assert (
        Item.objects.none().update(stock=0) == Item.objects.filter(pk__in=[]).update(stock=0) == 0
    )


def test_a_change_of_primary_key_deletes_and_creates():
    with muted():
        Seat.objects.create(line=1, number=1)
        Record.objects.create()
    Seat.objects.update(line=F("line") + 1)
    assert seen() == [("created", "2:1"), ("deleted", "1:1")]
    if connection.vendor == "postgresql":
        Record.objects.update(id=Func(function="gen_random_uuid", output_field=UUIDField()))
        assert [event.key for event in published("record.created")] == [
            str(Record.objects.get().id)
        ]


def test_all_chunks_get_the_same_time():
    Record.objects.bulk_create(Record() for _ in range(1100))
    Record.objects.update(moment=Now())
    assert Record.objects.values("moment").distinct().count() == 1


@pytest.mark.parametrize("rows", [Page._base_manager, Page.everything, QuerySet(Page)])
def test_any_manager_or_queryset_publishes_and_still_pickles(rows):
    rows.bulk_create([Page()])
    pickle.loads(pickle.dumps(rows.all())).update(gone=True)
    assert [kind for kind, _ in seen()] == ["created", "updated"]


def test_related_managers_publish():
    stock_up(1)
    owner = Owner.objects.create(name="o")
    owner.items(manager="objects").add(Item.objects.get())
    owner.items.clear()
    Item.objects.all()._raw_delete("default")
    assert [event.data["owner"] for event in published()] == [owner.pk, None, None]


def test_bulk_false_leaves_bulk_writes_alone_but_not_members():
    (group,) = Group.objects.bulk_create([Group(id=1, name="a")])
    Group.objects.update(name="b")
    assert seen() == []
    group.permissions.add(Permission.objects.first())
    assert seen() == [("updated", "1")]


def test_queries_are_per_chunk_and_memory_is_flat():
    stock_up(4000)
    with CaptureQueriesContext(connection) as queries:
        Item.objects.update(stock=F("stock") + 1)
    assert OutboxEvent.objects.count() == 4000
    assert len(queries) < 60

    def peak(rows):
        tracemalloc.start()
        rows.update(stock=F("stock") + 1)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(Item.objects.all()) < 1.6 * peak(Item.objects.filter(stock__lte=1000))
