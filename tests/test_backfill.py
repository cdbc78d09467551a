import pytest
from django.core.management import CommandError
from django.db.models import F

from streams_app import Stream, muted
from streams_app.models import Backfill, OutboxEvent
from streams_app.operations import backfill
from streams_app.operations.backfill import Backfiller
from streams_app.testing import published
from streams_app.tracking.links import trackers
from tests.probe.models import Item, Seat
from tests.world import in_thread, several_writers
from tools.processes import wait_for

BACKFILL = ("stream_backfill", "tracked", "probe.Item")


def stock_up(count):
    Stream("tracked")
    with muted():
        Item.objects.bulk_create(Item(code=str(n), status="sold") for n in range(count))


def test_each_row_gets_a_snapshot_that_only_the_named_group_applies(world):
    stock_up(3)
    world.declare("tracked", "old")
    world.declare("tracked", "new", types=["item.snapshot"], options={"start": "new"})
    assert "Published 3 rows" in world.command(*BACKFILL, "--group", "new")
    world.burst()
    assert [(e.type, e.data["status"]) for e in published()] == [("item.snapshot", "sold")] * 3
    assert (world.effects("new", "key"), world.effects("old")) == (["0", "1", "2"], [])
    assert "Everything is accounted for" in world.command("stream_audit", "--models")
    world.command("stream_replay", "tracked/old", "--since", "1h")
    world.command("stream_backfill", "tracked", "PROBE.item")
    world.burst()
    assert (len(world.effects("new")), len(world.effects("old"))) == (6, 3)


def test_composite_keys_are_paged(world, monkeypatch):
    monkeypatch.setattr(backfill, "CHUNK", 4)
    Stream("tracked")
    with muted():
        Seat.objects.bulk_create(Seat(line=n // 3, number=n % 3) for n in range(9))
    world.command("stream_backfill", "tracked", "probe.Seat")
    assert [event.key for event in published()] == [f"{n // 3}:{n % 3}" for n in range(9)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("traked", "probe.Item"), "Did you mean 'tracked'"),
        (("tracked", "Item"), "Did you mean 'probe.Item'"),
        (("tracked", "probe.Item", "--group", "g"), "no handler for 'item.snapshot'"),
    ],
)
def test_what_would_reach_nobody_is_refused(world, arguments, message):
    world.declare("tracked", types=["item.created"])
    with pytest.raises(CommandError, match=message):
        world.command("stream_backfill", *arguments)


@several_writers
def test_it_goes_on_after_sigkill_in_order_with_live_changes(world):
    stock_up(6000)
    done, ids = [], list(Item.objects.order_by("id").values_list("id", flat=True))

    def write():
        while not done:
            for row_id in ids[::-499]:
                Item.objects.filter(id=row_id).update(stock=F("stock") + 1)

    writer, process = in_thread(write), world.spawn(*BACKFILL)
    try:
        wait_for(lambda: Backfill.objects.filter(published__gt=0), process.log)
        process.kill()
        assert "Going on after" in world.command(*BACKFILL)
    finally:
        done.append(True)
        writer.join()
    assert sorted(int(event.key) for event in published("item.snapshot")) == list(range(6000))
    stock = {}
    for event in published("item.*"):
        expected = stock.get(event.key, 0) + (event.type == "item.updated")
        assert event.data["stock"] == expected
        stock[event.key] = expected
    assert not Backfill.objects.exists()


class CurrentTenant:
    name = None

    def headers(self):
        return {"tenant": self.name}


def test_a_backfill_takes_its_tenant_as_a_live_change_would(world, monkeypatch):
    world.configure(MIDDLEWARE=[f"{__name__}.CurrentTenant"])
    monkeypatch.setattr(CurrentTenant, "name", "acme")
    Item.objects.create(code="a")
    tracker = next(one for one in trackers if one.model is Item)
    (interrupted := Backfiller(tracker, None)).cursor.create(
        identity=interrupted.identity, after="0"
    )
    monkeypatch.setattr(CurrentTenant, "name", "zenith")
    assert not Backfiller(tracker, None).cursor.exists()
    Backfiller(tracker, None).run(print)
    assert list(OutboxEvent.objects.order_by("id").values_list("type", "tenant")) == [
        ("item.created", "acme"),
        ("item.snapshot", "zenith"),
    ]
