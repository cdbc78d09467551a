"""stream_status, stream_dlq, stream_tail, stream_replay and stream_group."""

import json
from argparse import ArgumentTypeError
from datetime import UTC, datetime, time, timedelta

import pytest
from django.core.management import CommandError

from streams_app import Stream
from streams_app.management import arguments
from streams_app.models import DeadLetter, OperatorAction, StoredEvent
from streams_app.operations import positions
from tests.world import publish_numbers
from tools.processes import wait_for


def problem_codes(world, *options):
    return set(world.problems(*options))


@pytest.mark.parametrize(("read", "counted_exactly"), [(30, 20_000), (30, 100), (2400, 200)])
def test_the_backlog_is_true_even_after_trimming(world, monkeypatch, read, counted_exactly):
    monkeypatch.setattr(positions, "COUNTED_EXACTLY", counted_exactly)
    publish_numbers(world.declare(), range(2500))
    world.relay()
    world.strand(read)
    world.redis().xtrim("s", maxlen=2490, approximate=False)
    group = world.status()["streams"]["s"]["groups"]["g"]
    assert (group["backlog"], group["pending"]) == (2500 - read, read)
    world.redis().xtrim("s", maxlen=50, approximate=False)
    assert world.status()["streams"]["s"]["groups"]["g"]["backlog"] == max(2500 - read, 50)


def test_check(world):
    stream = world.declare(max_attempts=1)
    assert "Nothing is urgent" in world.command("stream_status", "--check")
    publish_numbers(stream, range(3))
    assert problem_codes(world) == {"no_relay"}
    world.relay()
    world.strand()
    assert problem_codes(world) == {"no_worker"}
    limits = ("--max-age", "0.001s", "--max-backlog", 1, "--max-pending", 0)
    assert problem_codes(world, *limits) == {"no_worker", "age", "backlog", "pending"}
    with pytest.raises(CommandError, match="check failed"):
        world.command("stream_status", "--check")
    stream.publish("t", {"fails": 1})
    world.background(name="gone")
    wait_for(lambda: DeadLetter.objects.exists() and not world.pending())
    wait_for(
        lambda: (
            problem_codes(world) == {"dead"} and not world.status()["streams"]["s:dlq"]["unsent"]
        )
    )
    assert problem_codes(world, "--max-dead", 1) == set()


def test_status_with_redis_down(world, own_redis):
    world.declare().publish("t", {})
    own_redis.stop()
    assert problem_codes(world) == {"redis"}
    assert world.status()["streams"]["s"]["unsent"] == 1


@pytest.fixture
def fix(world):
    """Six dead letters in group g, none in the other, until the latch is opened."""
    world.declare(group="fine")
    stream, fix = world.declare(), world.latch()
    publish_numbers(
        stream,
        range(6),
        keys=2,
        only="g",
        broken_until=str(fix.path),
        password="hunter2",
        note="\x1b[2J",
    )
    world.burst()
    return fix


def test_dlq_list_show_and_export(world, fix):
    first = DeadLetter.objects.order_by("id").first()
    listed = world.command(
        "stream_dlq", "list", "--key", "k0", "--group", "s/g", "--type", "t*", "--since", "5m"
    )
    assert (listed.count("Reject: Still broken."), "3 in all" in listed) == (3, True)
    assert "Reject at tests.probe.script" in world.command("stream_dlq", "list", "--by-cause")
    shown, exported = (
        world.command("stream_dlq", "show", first.id),
        world.command("stream_dlq", "export"),
    )
    assert "Traceback" in shown
    assert not any(text in shown + exported for text in ("hunter2", "\x1b"))
    records = [json.loads(line) for line in exported.splitlines()]
    assert [record["data"]["n"] for record in records] == list(range(6))
    assert records[0]["data"]["note"] == "\x1b[2J"
    assert "hunter2" in world.command("stream_dlq", "export", "--unmasked")


def test_dlq_replay_goes_in_order_to_the_failed_group_only(world, fix):
    fix.open()
    assert "Would replay 6 " in world.command("stream_dlq", "replay", "--all", "--dry-run")
    assert (DeadLetter.objects.count(), OperatorAction.objects.count()) == (6, 0)
    assert "Replayed 6 " in world.command("stream_dlq", "replay", "--all", "--cause", "Reject")
    world.burst()
    world.assert_in_order(6)
    world.assert_in_order(6, "fine")
    action = OperatorAction.objects.get()
    assert (action.action, action.count, action.actor.endswith("(shell)")) == ("replay", 6, True)
    assert set(StoredEvent.objects.values_list("state", flat=True)) == {"resolved"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["discard"], "or --all"),
        (["discard", "--group", "g"], "or --all"),
        (["replay", "999999"], "has the ID 999999"),
        (["list", "--group", "fin"], "Did you mean 'fine'"),
        (["discard", "--all", "--stream", ""], "Unknown stream"),
        (["discard", "--all", "--cause", ""], "empty"),
        (["list", "--since", "01/02/2027"], "not a time such as"),
    ],
)
def test_dlq_refuses_what_is_unclear(world, fix, options, message):
    with pytest.raises(CommandError, match=message):
        world.command("stream_dlq", *options)
    assert DeadLetter.objects.count() == 6


@pytest.mark.parametrize(
    "text",
    [
        "2027-01-31 09:30",
        "2027-01-31 9:30",
        "2027-01-31T08:30:00Z",
        " 2027-01-31 08:30:00 UTC",
        "2027-01-31 09:30:00,000",
    ],
)
def test_times_as_people_type_them(settings, text):
    settings.TIME_ZONE = "Europe/Berlin"
    assert arguments.start_time(text) == datetime(2027, 1, 31, 8, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "seconds"), [("1h30m", 5400), ("2 H ago", 7200), ("1d 1s", 86401)]
)
def test_durations_as_people_type_them(text, seconds):
    before, found, after = datetime.now(UTC), arguments.start_time(text), datetime.now(UTC)
    assert before <= found + timedelta(seconds=seconds) <= after


def test_yesterday_is_a_whole_day():
    start, end = arguments.start_time("Yesterday"), arguments.end_time("yesterday")
    assert start.time() == time.min and end < datetime.now(UTC) < end + timedelta(days=1, seconds=1)


@pytest.mark.parametrize(
    ("text", "message"), [("1M", "minutes or months"), ("9999-12-31T23:00-12:00", "not a time")]
)
def test_an_unclear_or_impossible_time_is_refused(text, message):
    with pytest.raises(ArgumentTypeError, match=message):
        arguments.start_time(text)


def test_a_date_ends_at_midnight_and_an_ambiguous_time_is_refused(settings):
    settings.TIME_ZONE = "Europe/Berlin"
    assert arguments.end_time("2027-01-31").isoformat() == "2027-01-31T23:59:59.999999+01:00"
    with pytest.raises(ArgumentTypeError, match="clocks change"):
        arguments.start_time("2027-10-31 02:30")


def test_tail_prints_ranges_and_takes_nothing(world):
    stream = world.declare(stream={"partitions": 2})
    publish_numbers(stream, range(450), keys=1, token="hunter2")
    world.relay()

    def tail(*options):
        lines = world.command("stream_tail", "s", "--json", *options).splitlines()
        return [json.loads(line) for line in lines]

    everything = tail("--since", "1h")
    assert [entry["data"] for entry in everything] == [
        {"n": n, "token": "********"} for n in range(450)
    ]
    assert tail("-n", 2) == everything[-2:]
    assert (
        tail("--since", everything[5]["entry_id"], "--until", everything[7]["entry_id"])
        == everything[5:8]
    )
    assert tail("--until", "1h") == []
    world.burst()
    world.assert_in_order(450)


@pytest.mark.once
def test_tail_follows(world):
    publish_numbers(world.declare(), [0])
    world.relay()
    tail = world.spawn("stream_tail", "s").logged('{"n": 0}')
    world.redis().xadd("s", {"junk": b"\xff\x1b"})
    tail.logged(r'(undecodable)  {"junk": "\udcff\u001b"}')
    assert tail.log.count("\n") == 2


def test_replay_skips_what_was_processed_unless_told_otherwise(world):
    stream = world.declare(types=["old"])
    for n, kind, business_id in [
        (0, "old", "a"),
        (0, "old", "a"),
        (1, "new", "b"),
        (2, "other", "c"),
    ]:
        stream.publish(kind, {"n": n}, business_id=business_id, key="k")
    world.burst()
    world.forget_declarations()
    world.declare(types=["old", "new"]).publish("new", {"n": 3}, key="k")
    world.relay()
    replay = ("stream_replay", "s", "g", "--since", "1h")
    assert "Would queue 1 " in world.command(*replay, "--dry-run")
    assert not StoredEvent.objects.exists()
    assert "skipped 2 already handled and 1 not subscribed" in world.command(*replay)
    world.burst()
    assert world.effects() == [0, 1, 3]
    assert "Queued 0 " in world.command(*replay, "--until", "30m", "--reapply")
    assert "Queued 3 " in world.command(*replay, "--reapply")
    world.burst()
    assert world.effects() == [0, 1, 3, 0, 1, 3]


def test_a_paused_group_handles_nothing_until_it_is_resumed(world):
    world.declare(group="other")
    publish_numbers(world.declare(), range(3))
    world.command("stream_group", "pause", "s", "g")
    world.background()
    world.wait_for_effects(3, "other")
    assert (world.effects(), "s/g (paused)" in world.command("stream_status")) == ([], True)
    with pytest.raises(CommandError, match="live workers"):
        world.command("stream_group", "retire", "s", "g", "--force")
    world.command("stream_group", "resume", "s/g")
    world.wait_for_effects(3)


def test_unknown_names_get_the_nearest(world):
    Stream("orders").handler("t", group="shipping")(print)
    for command in (["stream_tail", "order"], ["stream_replay", "orders", "ship", "--since", "1h"]):
        with pytest.raises(CommandError, match="Did you mean 'orders"):
            world.command(*command)


@pytest.mark.parametrize(
    ("zone", "time"),
    [("America/Lima", "0001-01-01T00:00:00Z"), ("Asia/Tokyo", "9999-12-31T23:59:59Z")],
)
def test_a_time_that_has_no_local_date_is_shown(world, settings, zone, time):
    settings.TIME_ZONE = zone
    world.declare()
    world.redis().xadd(
        "s", {"specversion": "1.0", "id": "1", "source": "go", "type": "t", "time": time}
    )
    assert time[:10] in world.command("stream_tail", "s", "--last", 1)


@pytest.mark.parametrize(
    "command", [("stream_erase", "--key"), ("stream_dlq", "list", "--key"), ("stream_tail",)]
)
def test_an_argument_that_is_not_utf8_is_refused(world, command):
    with pytest.raises(CommandError, match="is not UTF-8"):
        world.command(*command, "caf\udce9")
