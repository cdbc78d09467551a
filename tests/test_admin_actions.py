"""Deciding about dead letters, and retrying and scheduled events."""

import html
import re
from dataclasses import make_dataclass

import pytest
from django.core.management import CommandError
from django.db import DatabaseError, connection

from streams_app import Reject, Stream
from streams_app.core.declarations import registry
from streams_app.db import registration
from streams_app.models import (
    ActionSubject,
    DeadLetter,
    OperatorAction,
    ScheduledEvent,
    StoredEvent,
)
from streams_app.operations import waiting
from tests.pages import BASE, act, ask, choice, follow, link, page, words
from tests.world import publish_numbers


def test_replay_and_discard_a_selection_or_a_filter(world, boss):
    stream, fix = world.declare(), world.latch()
    publish_numbers(stream, range(4), keys=2, broken_until=str(fix.path))
    publish_numbers(stream, [4], keys=2)
    world.burst()
    nothing = boss.post(f"{BASE}deadletter/?cause=no+such+cause", choice("discard"))
    assert "None of them" in follow(nothing)
    assert DeadLetter.objects.count() == 4
    act(boss, "deadletter/", "discard", [DeadLetter.objects.order_by("id").last().id])
    assert "overtaken" not in act(boss, "deadletter/?q=+k1", "replay")
    world.burst()

    def one_more_dies():
        publish_numbers(stream, [5], broken_until=str(fix.path))
        world.burst()

    assert "2 events are overtaken" in act(boss, "deadletter/", "replay", between=one_more_dies)
    fix.open()
    world.burst()
    assert (world.effects(), DeadLetter.objects.count()) == ([4, 1], 3)
    overtaken = DeadLetter.objects.earliest("id")
    edit = f"{BASE}deadletter/{overtaken.id}/edit/"
    assert "Confirm a replay out of order" in boss.post(edit, {"payload": "{}"}).content.decode()
    assert boss.post(edit, {"payload": '{"n": 0}', "out_of_order": 1}).status_code == 302
    assert 'name="out_of_order"' in act(boss, "deadletter/?q=k0", "replay", out_of_order=1)
    world.burst()
    assert (world.effects(key="k0"), DeadLetter.objects.count()) == ([4, 0, 2, 5], 0)
    assert list(OperatorAction.objects.order_by("id").values_list("actor", "action", "count")) == [
        ("admin", "discard", 1),
        ("admin", "replay", 1),
        ("admin", "replay", 1),
        ("admin", "edit and replay", 1),
        ("admin", "replay out of order", 2),
    ]
    assert "discarded by admin" in page(boss, "timeline/?q=k1")


def test_dead_letters_on_another_database(world, boss):
    world.declare(options={"using": "other"}, max_attempts=1).publish(
        "t", {"fails": 1}, business_id="far"
    )
    world.burst()
    assert "database=other" in page(boss, "overview/")
    for here in ("deadletter/", "deadletter/causes/"):
        assert "failure 1" in page(boss, link(page(boss, here), "There are more on database other"))
    details = link(page(boss, "deadletter/?database=other"), "far<")
    edit = link(page(boss, details), "Edit and replay")
    assert "queued for replay" in follow(boss.post(edit, {"payload": '{"fails": 2}'}))
    assert "to the dead letters: 1" in act(boss, "failedevent/?database=other", "cancel")
    assert "queued for replay: 1" in act(boss, "deadletter/?database=other", "replay")
    world.burst()
    act(boss, "deadletter/?database=other", "discard")
    assert not DeadLetter.objects.using("other").exists()
    assert re.findall("Operator action: ([a-z ]+)", page(boss, details)) == [
        "edit and replay",
        "cancel",
        "replay",
        "discard",
    ]


@pytest.mark.parametrize(
    ("action", "effects", "dead"), [("run_now", [0, 1, 2], 0), ("cancel", [], 1)]
)
def test_retrying_and_scheduled_events_run_now_or_are_cancelled(world, boss, action, effects, dead):
    stream = world.declare(backoff=[3600])
    publish_numbers(stream, [0], fails=1)
    publish_numbers(stream, [1])
    stream.publish("t", {"n": 2}, key="k0", delay=3600)
    world.burst()
    act(boss, "failedevent/", action, [StoredEvent.objects.get(attempts=1).id])
    act(boss, "scheduledevent/", action)
    world.burst()
    assert (world.effects(), DeadLetter.objects.count(), ScheduledEvent.objects.count()) == (
        effects,
        dead,
        0,
    )


def raising(messages):
    """Make a dead letter for each, all from one line."""
    stream = Stream("s")

    @stream.handler("t", group="g", max_attempts=1)
    def handle(event):
        raise Reject(messages[event.data["n"]])

    stream.publish_many(
        {"type": "t", "data": {"n": n}, "business_id": f"order-{n}"} for n in range(len(messages))
    )


def test_one_lines_messages_are_told_apart_and_discarded_apart(world, boss):
    statuses = [404] * 12 + [402] * 11 + [503] * 10
    raising([f"{status} Error for /orders/{n}" for n, status in enumerate(statuses)])
    world.burst()
    causes = page(boss, "deadletter/causes/")
    assert re.findall(r"(\d+) × Reject: (\d+)", words(causes)) == [
        ("12", "404"),
        ("11", "402"),
        ("10", "503"),
    ]
    question, _ = ask(boss, "deadletter/", choice("discard"))
    assert re.findall(r"Reject: (\d+)", question) == ["404", "402", "503"]
    assert "discarded: 12" in act(boss, link(causes, "Reject: 404"), "discard")
    assert {error[8:11] for error in DeadLetter.objects.values_list("error", flat=True)} == {
        "402",
        "503",
    }
    assert "503 Error" in world.command("stream_dlq", "list", "--by-cause")


def test_filters_and_the_page_are_kept(world, boss):
    raising(["no"] * 51)
    world.burst()
    second = f"{BASE}deadletter/?group=s%2Fg&p=2"
    details = page(boss, link(page(boss, second), "order-0<"))
    back = html.unescape(re.search(r'name="next" value="([^"]*)"', details)[1])
    only = DeadLetter.objects.get(business_id="order-0").id
    _, confirm = ask(boss, "deadletter/", choice("discard", [only]) | {"next": back})
    assert confirm().url == second
    assert "order-50" in page(boss, second)
    grouped = link(page(boss, "deadletter/?q=order-7"), "Group by cause")
    assert "1 in s/g" in page(boss, grouped)
    assert "Nothing matches" in page(boss, "deadletter/causes/?type=other")
    _, confirm = ask(boss, "deadletter/", choice("discard") | {"next": "//elsewhere.example/"})
    assert confirm().url == f"{BASE}deadletter/"


def test_a_decided_dead_letter_stays_viewable(world, boss):
    stream = world.declare(max_attempts=1)
    for name in ("edited", "discarded"):
        stream.publish("t", {"n": 1, "fails": 9}, business_id=name)
    world.burst()
    edited, discarded = DeadLetter.objects.order_by("id")
    boss.post(f"{BASE}deadletter/{edited.id}/edit/", {"payload": '{"n": 2}'})
    act(boss, "deadletter/", "discard")
    assert "Not known yet" in page(boss, f"deadletter/{edited.id}/change/")
    world.burst()
    text = words(page(boss, link(page(boss, "deadletter/?state=edited"), "edited<")))
    for part in (
        "edited and replayed by admin",
        "Processed at",
        '"n": 2',
        '"fails": 9',
        "failure 1",
    ):
        assert part in text
    assert "will never apply it" in page(boss, f"deadletter/{discarded.id}/change/")
    assert "There are no dead letters" in page(boss, "deadletter/")


def test_the_record_names_and_finds_what_was_changed_until_it_is_erased(world, boss):
    raising(["no"] * 30)
    world.burst()
    cause = DeadLetter.objects.first().cause
    act(boss, "deadletter/", "discard")
    record = OperatorAction.objects.get()
    assert record.count == 30
    assert all(part in record.detail for part in ("s/g", cause, "order-0, order-1"))
    for term, hits in {"order-29": 1, "s/g": 1, "Reject": 1, "ADMIN": 1, "order-30": 0}.items():
        assert page(boss, f"operatoraction/?q={term}").count("/change/?") == hits, term
    world.command("stream_erase", "--key", "order-0")
    assert "order-0," not in page(boss, f"operatoraction/{record.id}/change/")
    assert not ActionSubject.objects.filter(business_id="order-0").exists()


def test_an_action_that_fails_midway_records_how_far_it_came(world, boss, monkeypatch):
    publish_numbers(world.declare(backoff=[3600]), range(4), keys=4, fails=1)
    world.burst()
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    move = waiting.make_dead_letter

    def fail_at_the_third(delivery, actor):
        if delivery.message.key == "k2":
            raise DatabaseError("the disk is full")
        return move(delivery, actor)

    monkeypatch.setattr(waiting, "make_dead_letter", fail_at_the_third)
    assert "stopped: the disk is full" in act(boss, "failedevent/", "cancel")
    assert (OperatorAction.objects.get().count, DeadLetter.objects.count()) == (2, 2)


def test_cancelling_a_retry_keeps_its_cause(world, boss):
    publish_numbers(world.declare(backoff=[3600]), [0], fails=1)
    world.burst()
    before = StoredEvent.objects.values_list("cause", "error", "traceback").get()
    act(boss, "failedevent/", "cancel")
    assert DeadLetter.objects.values_list("cause", "error", "traceback").get() == before


def test_run_now_confirmed_twice_gives_one_attempt(world, boss):
    publish_numbers(world.declare(backoff=[3600]), [0], fails=9)
    world.burst()
    _, confirm = ask(boss, "failedevent/", choice("run_now"))
    assert "s/g has no live worker" in follow(confirm())
    assert "They are due already" in follow(confirm())
    world.burst()
    assert "They changed after you were asked" in follow(confirm())
    world.burst()
    assert StoredEvent.objects.get().attempts == 2


@pytest.mark.parametrize(
    ("now", "reason"),
    [({"group": "h"}, "no longer declares the group s/g"), ({"types": ["x"]}, "no handler for")],
)
def test_a_replay_that_nothing_could_run_is_refused(world, boss, now, reason):
    publish_numbers(world.declare(max_attempts=1), [0], fails=1)
    world.burst()
    world.forget_declarations()
    world.declare(**now)
    registration.record_declarations(registry.groups(), deploying=True)
    assert act(boss, "deadletter/", "replay").count(reason) == 2
    edit = f"{BASE}deadletter/{DeadLetter.objects.get().id}/edit/"
    assert reason in boss.post(edit, {"payload": "{}"}).content.decode()
    with pytest.raises(CommandError, match=reason):
        world.command("stream_dlq", "replay", "--all")
    assert DeadLetter.objects.count() == 1


def test_a_failed_upgrade_shows_its_line_and_the_datas_version(world, boss):
    Stream("s").publish("t", {})
    world.forget_declarations()
    stream = Stream("s")
    kind = stream.event("t", version=2)(make_dataclass("Paid", [("currency", str)]))
    stream.handler(kind, group="g")(print)

    @stream.upgrade(kind, from_version=1)
    def add_currency(data):
        return {"currency": data["country"]}

    world.burst()
    row = DeadLetter.objects.get()
    assert row.cause.endswith("in add_currency")
    assert 'data["country"]' in row.traceback
    assert "is in version 1" in page(boss, f"deadletter/{row.id}/edit/")
    assert f"/{row.id}/change/" in page(boss, f"deadletter/?q={row.entry_id}")
