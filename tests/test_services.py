"""A service that consumes another's events."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import timedelta

import pytest
from django.core.management import CommandError
from django.db.models import F
from django.utils import timezone

from streams_app.broker import Broker
from streams_app.consumer.stored import key_history
from streams_app.consumer.stored.decisions import ERASED
from streams_app.consumer.stored.requeue import Request
from streams_app.core.declarations import registry
from streams_app.errors import Refused
from streams_app.models import DeadLetter, GroupRecord, ProcessedEvent
from streams_app.operations import parcels
from tests.world import ROOT, publish_numbers
from tools.redis_servers import RedisServer

REPLAY = ("stream_replay", "s", "g", "--since", "1h")


def send(world, n, key="k", type="t", **more):
    fields = {"specversion": "1.0", "id": f"e{n}", "source": "other", "type": type}
    fields |= {"partitionkey": key, "time": timezone.now().isoformat()}
    return world.redis().xadd("s", {**fields, "data": json.dumps({"n": n}), **more})


def subscribe(world, *types):
    world.forget_declarations()
    world.declare(types=types)


def audit(world):
    return json.loads(world.command("stream_audit", "--json"))["groups"][0]


def test_a_replay_takes_from_redis_in_order_and_says_how_far_that_reaches(world):
    subscribe(world, "t")
    for n, (key, kind) in enumerate([("a", "new"), ("a", "new"), ("b", "new"), ("b", "t")]):
        send(world, n, key, kind)
    send(world, 0, "a", "new")
    world.burst()
    subscribe(world, "t", "new")
    said = world.command(*REPLAY)
    assert "Queued 2 " in said and "Left 1. Later events" in said and "events back to 20" in said
    world.burst()
    assert world.effects() == [3, 0, 1]
    assert "Queued 4 " in world.command(*REPLAY, "--reapply")
    world.burst()
    assert (world.effects(key="a"), world.effects(key="b")) == ([0, 1, 0, 1], [3, 2, 3])


@pytest.mark.parametrize("after_reading", [False, True])
def test_an_event_that_is_applied_during_a_reapply_runs_again_last(
    world, monkeypatch, after_reading
):
    def read(*arguments):
        monkeypatch.setattr(key_history, "read", real)
        found = real(*arguments)
        send(world, 1)
        world.burst()
        return found if after_reading else real(*arguments)

    world.declare()
    send(world, 0)
    world.burst()
    real = key_history.read
    monkeypatch.setattr(key_history, "read", read)
    world.command(*REPLAY, "--reapply")
    world.burst()
    assert (world.effects(), DeadLetter.objects.count()) == ([0, 1, 0, 1], 0)


@pytest.mark.parametrize("while_queuing", [False, True])
def test_a_reapply_leaves_out_an_erased_event_that_its_producer_sends_again(
    world, monkeypatch, while_queuing
):
    def read(*arguments):
        monkeypatch.setattr(key_history, "read", real)
        found = real(*arguments)
        ProcessedEvent.objects.update(business_id=ERASED)
        return found

    world.declare()
    send(world, 0)
    world.burst()
    real = key_history.read
    if while_queuing:
        monkeypatch.setattr(key_history, "read", read)
    else:
        world.command("stream_erase", "--key", "k")
        send(world, 0)
        world.burst()
    assert f"Queued {while_queuing:d} " in world.command(*REPLAY, "--reapply")
    world.burst()
    assert world.effects() == [0]


def test_what_may_have_outlived_its_dedup_row_is_neither_replayed_nor_a_hole(world):
    world.declare()
    long_ago = timezone.now() - timedelta(days=40)
    fields = {"specversion": "1.0", "id": "old", "source": "o", "type": "t", "data": '{"n": 0}'}
    world.redis().xadd("s", fields, id=f"{long_ago.timestamp() * 1000:.0f}-0")
    world.burst()
    ProcessedEvent.objects.all().delete()
    GroupRecord.objects.update(registered_at=long_ago - timedelta(days=1))
    assert "Left 1 that are older" in world.command("stream_replay", "s/g", "--since", "50d")
    assert "1 events that are older than its dedup rows" in audit(world)["not_covered"]
    world.burst()
    assert world.effects() == [0]


def test_the_audit_counts_repairs_and_orders_what_redis_holds(world):
    stream = world.declare(types=["t"])
    publish_numbers(stream, [9])
    for n, kind in enumerate(["t", "t", "unwanted"]):
        send(world, n, type=kind)
    world.burst()
    world.redis().xgroup_setid("s", "g", send(world, 3, "lost"))
    send(world, 4, "later")
    with pytest.raises(CommandError, match="1 unaccounted"):
        world.command("stream_audit")
    world.expects_repairs = True
    world.command("stream_audit", "--repair")
    found = audit(world)
    assert [found[n] for n in ("applied", "skipped", "waiting", "on_its_way")] == [3, 1, 1, 1]
    world.burst()
    said = world.command("stream_audit")
    assert "Redis does not hold" in said and "Everything that can be seen from here" in said
    assert (sorted(world.effects()), audit(world)["order"]["checked"]) == ([0, 1, 3, 4, 9], 5)
    ProcessedEvent.objects.filter(event_id="e0").update(id=F("id") + 1000, processed_at=0)
    with pytest.raises(CommandError, match="out of order: 1"):
        world.command("stream_audit")


def test_a_command_that_does_nothing_says_why(world):
    stream = world.declare()
    world.burst()
    assert "no event of another producer" in world.command(*REPLAY)
    publish_numbers(stream, [0])
    world.burst()
    assert "outbox reaches back to" in world.command(*REPLAY, "--until", "30m")
    with pytest.raises(CommandError, match="no other service's worker has created one"):
        world.command("stream_replay", "s/theirs", "--since", "1h")
    world.redis().xgroup_create("s", "theirs", "$")
    with pytest.raises(CommandError, match="this library's workers"):
        world.command("stream_replay", "s/theirs", "--since", "1h")


def test_an_erasure_reaches_a_range_that_waits_for_another_service(world):
    stream = world.declare()
    publish_numbers(stream, range(4), keys=2)
    world.burst()
    GroupRecord.objects.update(registered_at=None)
    world.forget_declarations()
    world.declare(group=None)
    assert "Sent 4 " in world.command(*REPLAY)
    world.command("stream_erase", "--key", "k0")
    assert [e.get("subject") for e in world.entries("s:replay:g")] == ["k1", "k1", None]


def hand_over(world, after_entry=lambda done: None, **request):
    """As the producer would."""
    since = timezone.now() - timedelta(hours=1)
    with Broker() as broker:
        key = parcels.key_of(broker, "s", "g")
        return parcels.send(key, ("s", "g"), since, Request(**request), "ada", after_entry)


def four_applied(world):
    publish_numbers(world.declare(), range(4))
    world.burst()


def test_two_ranges_are_not_sent_at_once(world):
    def send_another(done):
        with pytest.raises(Refused, match="being sent"):
            hand_over(world)

    four_applied(world)
    assert hand_over(world, send_another) == hand_over(world) == 4


@pytest.mark.parametrize("lost", ["s:replay:g", "streams_app:sending:s:replay:g", "an entry"])
def test_a_range_of_which_redis_has_lost_a_part_is_not_asked_for(world, lost):
    def lose(done):
        if done == 1 and lost == "an entry":
            client = world.redis("s:replay:g")
            assert client.xdel("s:replay:g", client.xrange("s:replay:g")[-1][0])
        elif done == 1:
            assert world.redis(lost).delete(lost)

    four_applied(world)
    with pytest.raises(Refused, match="Run this again"):
        hand_over(world, lose, reapply=True)
    world.burst()
    assert world.effects() == [0, 1, 2, 3]


def test_an_interrupted_range_is_dropped_and_holds_up_no_other(world):
    four_applied(world)
    hand_over(world, reapply=True)
    with pytest.raises(ZeroDivisionError):
        hand_over(world, lambda done: 1 / (1 - done))
    world.burst()
    assert (sorted(world.effects()), world.entries("s:replay:g")) == ([0, 0, 1, 1, 2, 2, 3, 3], [])


def test_a_former_leader_does_not_go_on_with_a_range_that_another_has_finished(world):
    four_applied(world)
    hand_over(world, reapply=True)
    with Broker() as broker:
        next(steps := parcels.take(broker, registry.find_group("s", "g")))
        world.burst()
        list(steps)
    world.burst()
    assert len(world.effects()) == 8


@pytest.mark.once
@pytest.mark.slow
def test_the_two_example_services(tmp_path):
    def run(service, *arguments):
        settings = f"example_services.{service}.settings"
        own = {"DJANGO_SETTINGS_MODULE": settings, "REDIS_URL": redis.url, "DATA_FOLDER": tmp_path}
        command = [sys.executable, "-m", "django", *arguments]
        done = subprocess.run(
            command, cwd=ROOT, env=os.environ | own, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def stock():
        run("warehouse", "stream_consume", "--burst")
        with closing(sqlite3.connect(tmp_path / "warehouse.sqlite3")) as database:
            return database.execute("SELECT sku, name, reserved FROM warehouse_stock").fetchall()

    first_day = """
from example_services.checkout.streams import *
from streams_app import muted
with muted(): Item.objects.create(sku="pot", name="Pot")
place_order("1", "pot", 2), place_order("1", "pot", 2), place_order("2", "pot", 3)
"""
    with RedisServer() as redis:
        for service in ("checkout", "warehouse"):
            run(service, "migrate")
        run("checkout", "shell", "-c", first_day)
        run("checkout", "stream_relay", "--burst")
        redis.call("XTRIM", "services:orders", "MAXLEN", 0)
        assert stock() == []
        assert "Sent 3 " in run("checkout", "stream_replay", "orders/warehouse", "--since", "1h")
        run("checkout", "stream_backfill", "orders", "checkout.Item", "--group", "warehouse")
        assert stock() == [("pot", "", 5)]
        run("checkout", "stream_relay", "--burst")
        run("checkout", "stream_replay", "orders/warehouse", "--since", "1h")
        assert stock() == [("pot", "Pot", 5)]
        assert redis.call("XLEN", "services:orders:replay:warehouse") == 0
