"""Each handler's history, and its charts."""

import random
import re
import statistics
from collections import Counter

import pytest

from streams_app import Stream
from streams_app.core import histograms
from streams_app.core.declarations import registry
from streams_app.db import catalog, counters, periods
from streams_app.models import HandlerPeriod, OutboxEvent, Tally
from streams_app.operations.history import RANGES, History
from streams_app.runtime.leader import prune_records
from tests.pages import link, page, staff, words
from tests.world import publish_numbers, several_writers
from tools.processes import wait_for

PAGE = "overview/group/?stream=s&group=g"


@pytest.fixture(autouse=True)
def nothing_unsaved():
    periods._unsaved.clear()


def history(span="hour"):
    return History(registry.find_group("s", "g"), RANGES[span])


def test_percentiles_are_right_to_within_five_percent():
    rng = random.Random(1)
    seconds = [rng.lognormvariate(-3, 2) for _ in range(5000)]
    kept = histograms.load(histograms.dump(Counter(map(histograms.bucket_of, seconds))))
    exact = statistics.quantiles(seconds, n=100)
    for share in (50, 95):
        assert histograms.percentile(kept, share / 100) == pytest.approx(exact[share - 1], rel=0.05)


@pytest.mark.parametrize("handler", [{}, {"atomic": False}, {"batch": 3}])
def test_a_worker_records_what_was_done_and_what_failed(world, handler):
    stream = world.declare(max_attempts=2, **handler)
    publish_numbers(stream, range(6), keys=6)
    stream.publish("t", {"fails": 9})
    world.burst()
    (total,) = history().totals()
    assert (total["all_done"], total["all_failed"]) == (6, 2)
    (own,) = history().series([total["handler"]]).values()
    assert sum(period.run_times.total() for period in own) == total["all_calls"] >= 4


@several_writers
def test_the_page_shows_a_slow_event_its_backlog_and_the_marks(world, boss, monkeypatch):
    monkeypatch.setattr("streams_app.runtime.heartbeats.SAVE_HISTORY_EVERY", 0.1)
    stream, latch = world.declare(), world.latch()
    stream.publish("t", latch.data, key="slowpoke")
    publish_numbers(stream, range(4))
    world.relay()
    for action in ("pause", "resume"):
        world.command("stream_group", action, "s/g")
    world.background()
    wait_for(lambda: sum(HandlerPeriod.objects.values_list("busy", flat=True)) > 1.7)
    latch.open()
    world.wait_for_effects(5)
    world.stop_all()
    markup = page(boss, link(page(boss, "overview/"), '<span class="quiet">s/'))
    assert "highest 5" in markup and "paused, resumed" in markup and "done 5, failed 0" in markup
    slowest = history().slowest()[0]
    assert slowest.seconds > 1 and "slowpoke" in words(page(boss, link(markup, "t slowpoke")))
    sent_at = OutboxEvent.objects.get(event_id=slowest.event_id).sent_at
    assert (slowest.row.processed_at - sent_at).total_seconds() > slowest.seconds - 0.1
    assert "slowpoke" not in page(staff("view_overview"), PAGE)


@pytest.mark.slow
def test_merging_changes_no_chart_and_old_periods_go(world, monkeypatch):
    world.declare()
    rng, now = random.Random(2), counters.this_minute()
    for module in (counters, periods):
        monkeypatch.setattr(module, "this_minute", lambda: now)
    HandlerPeriod.objects.bulk_create(
        HandlerPeriod(
            group_identity=catalog.group_identity("s", "g"),
            handler="h",
            minute=now - int(rng.choice([3, 300, 3000, 14000]) * rng.random()),
            done=rng.randrange(9),
            backlog=rng.randrange(9),
            run_times=histograms.dump(Counter([rng.randrange(5)])),
            slowest=rng.random(),
        )
        for _ in range(400)
    )
    for kind in (counters.DEPLOYED, "processed"):
        Tally.objects.create(minute=now - 5000, stream="s", group="g", outcome=kind, count=1)
    before = [history(span).series(["h"]) for span in RANGES]
    while prune_records.prune(0):
        pass
    assert [history(span).series(["h"]) for span in RANGES] == before
    assert HandlerPeriod.objects.count() < 320
    assert not HandlerPeriod.objects.filter(minute__lt=now - counters.KEPT_FOR).exists()
    assert (Tally.objects.count(), list(history("week").marks().values())) == (1, [{"deployed"}])


@pytest.mark.parametrize("query", ["", "&range=week&handler=%00", "&range=day", "x"])
def test_the_page_needs_no_redis_and_takes_any_query(world, boss, query):
    Stream("s").handler("t", group="g")(print)
    world.settings.STREAMS = {"REDIS_URL": "unix:///nonexistent"}
    markup = boss.get(f"/admin/streams_app/{PAGE}{query}", follow=True).content.decode()
    assert re.search("No handler of this group has run|declares no group s/gx", markup)
