"""What an event says of a row's values, and how its name and key are chosen."""

import math

import pytest
from django.db import connection, migrations
from django.db.migrations.state import ProjectState
from django.db.models.expressions import RawSQL

from streams_app import muted
from streams_app.testing import published
from streams_app.tracking.keys import Key
from streams_app.tracking.values import plain
from tests.probe import models
from tests.probe.models import Item, Line, Record, TrackedTwin
from tests.world import on_postgres


@pytest.mark.django_db
def test_an_encrypted_field_is_published_as_stored_and_compared_as_python_has_it():
    row = TrackedTwin.objects.create(id=1, secret="hunter2")
    with connection.cursor() as cursor:
        cursor.execute("SELECT secret FROM probe_trackedtwin")
        (ciphertext,) = cursor.fetchone()
    assert published()[0].data["secret"] == ciphertext
    row.save()
    assert len(published()) == 1
    TrackedTwin.objects.update(secret="other")
    assert list(published()[1].previous) == ["secret"] and "hunter2" not in repr(published())


@pytest.mark.django_db
def test_an_encrypted_key_gives_way_to_the_primary_key():
    assert Key("a test", TrackedTwin, "secret").text(7, "00:61", connection) == "7"


@pytest.mark.django_db
def test_a_value_that_cannot_be_read_does_not_stop_a_write():
    TrackedTwin.objects.create(id=1)
    with connection.cursor() as cursor:
        cursor.execute("UPDATE probe_trackedtwin SET secret = 'under a lost key'")
    assert TrackedTwin.objects.update(n=1) == 1
    assert published()[-1].data["secret"] == "under a lost key"


@pytest.mark.django_db
def test_values_that_json_lacks():
    values = [math.nan, -math.inf, [b"\0", memoryview(b"a")], (range(3),), {1: None}]
    assert plain(values) == ["NaN", "-Infinity", ["AA==", "YQ=="], ["range(0, 3)"], {"1": None}]


@pytest.mark.django_db
def test_a_row_that_is_already_too_large_can_be_changed_mended_and_deleted():
    with muted():
        Record.objects.bulk_create([Record(document="x" * 2**20) for _ in range(2)])
    first, second = Record.objects.all()
    Record.objects.filter(pk=first.pk).update(day="2027-01-01")
    Record.objects.filter(pk=first.pk).update(document="small")
    second.delete()
    omitted = [event.data["_omitted"] for event in published()]
    assert omitted == [["data.document"], ["previous.document"], ["data.document"]]


@pytest.mark.django_db
def test_lines_share_their_orders_key_and_keep_an_old_address_to_themselves():
    with muted():
        order = Item.objects.create(code="10086")
    Line.objects.create(order=order, address="1 Old Street")
    loose = Line.objects.create()
    Line.objects.filter(order=order).update(address="", quantity=2)
    order.delete()
    assert [(event.type, event.key, event.previous) for event in published("line.*")] == [
        ("line.created", "10086", None),
        ("line.created", str(loose.pk), None),
        ("line.updated", "10086", {"quantity": 1}),
        ("line.deleted", "10086", None),
    ]


def test_a_migration_that_uses_the_real_model_publishes_nothing(world):
    migration = migrations.Migration("seed", "probe")
    migration.operations = [migrations.RunPython(lambda *_: Item.objects.create(code="free"))]
    with connection.schema_editor() as editor:
        migration.apply(ProjectState(), editor)
    assert (Item.objects.count(), published()) == (1, [])


@pytest.mark.skipif(not hasattr(models, "Leaf"), reason="needs Django 6.1")
@pytest.mark.parametrize("delete", [lambda rows: rows.delete(), lambda rows: rows.get().delete()])
@pytest.mark.django_db
def test_cascades_inside_the_database_publish(delete):
    going, staying = (models.Trunk.objects.create() for _ in range(2))
    with muted():
        models.Leaf.objects.create(branch=going.branch_set.create())
        models.Leaf.objects.create(branch=staying.branch_set.create(), shade=going)
    delete(models.Trunk.objects.filter(pk=going.pk))
    assert sorted(event.type for event in published()) == ["leaf.deleted", "leaf.updated"]


@on_postgres
@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize("text", ["infinity", "-infinity", "10000-01-01"])
@pytest.mark.django_db
def test_a_date_that_python_cannot_hold_is_published_as_its_text(text, count):
    Record.objects.bulk_create(Record() for _ in range(count))
    odd = {"day": RawSQL("%s::date", [text]), "moment": RawSQL("%s::timestamptz", [text])}
    assert Record.objects.update(**odd) == count
    assert Record.objects.update(day="2027-01-01", moment=None) == count
    first, *_, last = published("record.updated")
    assert first.data["day"] == last.previous["day"] == text
