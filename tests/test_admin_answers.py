"""The admin says what is wrong, why an event waits, and who did what."""

import re
from dataclasses import dataclass
from decimal import Decimal

import pytest
from django.db.models import F

from streams_app import Stream, context, testing
from streams_app.db import counters
from streams_app.models import DeadLetter, HandlerState, OutboxEvent, StoredEvent
from tests.pages import BASE, act, follow, link, page, staff, words
from tests.world import publish_numbers


def press(client, markup, label):
    """Send the form of the first button with that label."""
    form = next(f for f in re.findall(r"(?s)<form.*?</form>", markup) if f">{label}</button>" in f)
    fields = dict(re.findall(r'name="(\w+)" value="([^"]*)"', form))
    return follow(client.post(re.search('action="([^"]*)"', form)[1], fields))


def edit(client, row, payload):
    fields = {"version": row.version, "payload": payload}
    return client.post(f"{BASE}deadletter/{row.id}/edit/", fields)


@dataclass
class Priced:
    price: Decimal


def test_the_editor_refuses_what_the_events_class_would(world, boss):
    (stream := Stream("s")).event("priced")(Priced)
    stream.handler(Priced, group="g", max_attempts=1)(lambda event: 1 / 0)
    stream.publish(Priced(Decimal(1)))
    testing.drain()
    refusal = edit(boss, DeadLetter.objects.get(), '{"price": "19,90"}')
    assert "price" in re.search('role="alert">([^<]*)', refusal.text)[1]
    assert DeadLetter.objects.get().edited_fields == ""


def test_who_edited_who_replayed_and_a_double_click(world, boss):
    world.declare(max_attempts=1).publish("t", {"fails": 9, "token": "secret"})
    testing.drain()
    row, editor = DeadLetter.objects.get(), staff("view_deadletter", "edit_deadletter")
    payload = '{"fails": 8, "token": "********(1)"}'
    assert "queued for replay" in follow(edit(editor, row, payload))
    assert "saved and replayed already" in follow(edit(editor, row, payload))
    assert "was not applied" in edit(editor, row, '{"fails": 7}').text
    testing.drain()
    act(boss, "deadletter/", "replay")
    assert "edited by user1, and replayed by admin" in page(boss, f"deadletter/{row.id}/change/")


def test_a_replayed_event_that_keeps_failing_can_be_moved_back(world, boss):
    def fail_again():
        testing.drain(retries=False, skip=2)

    world.declare(backoff=[1]).publish("t", {"fails": 99})
    testing.drain()
    act(boss, "deadletter/", "replay")
    testing.drain(retries=False)
    assert "moved to the dead letters: 1" in act(boss, "failedevent/", "cancel", between=fail_again)


def test_one_note_tells_of_a_flush_until_it_is_dismissed(world, boss):
    counters._unsaved.clear()
    for name in "abc":
        stream = world.declare(name)
        publish_numbers(stream, range(name != "c"))
    world.burst()
    world.flush()
    world.burst()
    markup = page(boss, "overview/")
    assert re.findall(r"Redis lost data of ([^.]*)", markup) == ["a, b"]
    assert "Dismiss" not in page(staff("view_overview"), "overview/")
    assert "Redis lost data of" not in press(boss, markup, "Dismiss")


def test_a_problem_has_its_real_start_or_none_and_its_button(world, boss):
    world.declare()
    world.command("stream_group", "pause", "s/g")
    since = world.problems()["paused"]["since"]
    assert since and since == world.problems()["paused"]["since"]
    assert "Resumed s/g" in press(boss, page(boss, "overview/"), "Resume")
    world.settings.STREAMS = {"REDIS_URL": "unix:///nonexistent"}
    assert world.problems()["redis"]["since"] is None
    assert not re.search("No relay is running|not running", page(boss, "overview/"))


def test_trouble_comes_first_and_idle_groups_fold_away(world, boss, monkeypatch):
    counters._unsaved.clear()
    for number in range(12):
        stream = world.declare(f"s{number:02}", max_attempts=1)
        publish_numbers(stream, range(number in (3, 11)), fails=number // 11)
    world.burst()
    shown, _, folded = page(boss, "overview/").partition('id="idle-groups"')
    assert re.findall(r'id="group-(\w+)', shown) == ["s11", "s03"]
    assert "10 groups have been idle" in folded
    monkeypatch.setattr("streams_app.admin.overview_page.PER_PAGE", 10)
    assert re.findall(r'id="group-(\w+)', page(boss, "overview/?groups=2")) == ["s09", "s10"]


def test_a_long_chain_has_pages_and_its_trouble_in_sight(world, boss):
    stream = world.declare(max_attempts=1)
    with context(correlation_id="request-1"):
        stream.publish_many(
            {"type": "t", "data": {"fails": n == 7}, "business_id": f"b{n}."} for n in range(150)
        )
    testing.drain()
    newest = page(boss, "timeline/?q=request-1")
    earlier = page(boss, link(newest, "Earlier events"))
    trouble, _, rest = newest.partition("Earlier events")
    names = re.findall(r">s · b(\d+)\.", earlier.partition("Newest events")[2] + rest)
    assert (names, "s · b7." in trouble) == (list(map(str, range(150))), True)


def test_every_wait_has_its_reason_and_a_link(world, boss):
    stream = world.declare(max_attempts=2)
    for name, fails in (("retried", 1), ("dead", 9), ("behind", 0), ("further", 0)):
        stream.publish("t", {"fails": fails}, key="k", business_id=name)
    world.burst()
    world.command("stream_group", "pause", "s/g")
    stream.publish("t", {}, key="k")
    world.relay()
    markup = page(boss, "timeline/?q=k")
    assert "Earlier error: ValueError: failure 1" in markup and "holds up 2 later events" in markup
    assert "wait for it: 2" in page(boss, link(markup, "Behind the dead letter t dead"))
    assert "s/g is paused" in page(boss, link(markup, "Its group is paused"))


def test_search_finds_ids_types_decided_letters_and_others_duplicates(world, boss, monkeypatch):
    stream = world.declare(max_attempts=1)
    event = stream.publish("rare", {"fails": 1}, business_id="order-7")
    publish_numbers(stream, range(5))
    for name in ("first", "again"):
        fields = {"specversion": "1.0", "id": name, "type": "t", "businessid": "theirs"}
        world.redis().xadd("s", fields)
    world.burst()
    act(boss, "deadletter/", "discard")
    for path in ("timeline", "deadletter", "outboxevent"):
        for term in (event.id, "rare", "order-7"):
            assert (path, term, "order-7<" in page(boss, f"{path}/?q={term}")) == (path, term, True)
    for term in ("theirs", "again"):
        assert "skipped as a duplicate" in page(boss, f"timeline/?q={term}")
    monkeypatch.setattr("streams_app.operations.selection.MOST_SCANNED", 1)
    assert "order-7<" in page(boss, f"timeline/?q={event.id}")


def test_an_event_without_a_business_id_is_named_by_its_key(world, boss):
    stream = world.declare(max_attempts=1)
    for fails in (0, 1):
        stream.publish("t", {"fails": fails}, key="customer-9")
    world.burst()
    stream.publish("t", {}, key="customer-9")
    world.relay()
    world.strand()
    paths = ("outboxevent", "processedevent", "deadletter", "pendingentry")
    assert [path for path in paths if "customer-9" not in page(boss, f"{path}/")] == []
    question = boss.post(f"{BASE}pendingentry/", {"action": "bury", "select_across": "1"})
    assert "customer-9" in question.text


def test_a_breaker_shows_its_latest_error_and_goes_with_its_option(world, boss):
    def call(event):
        raise ConnectionError(status)

    status, stream = 503, Stream("s")
    stream.handler("t", group="g")(call)
    publish_numbers(stream, range(12), keys=12)
    testing.drain(retries=False)
    status = 401
    testing.drain(retries=False, skip=5)
    assert HandlerState.objects.get().error == "ConnectionError: 401"
    detail = f"failedevent/{StoredEvent.objects.first().id}/change/"
    assert "has an open breaker" in page(boss, detail)
    world.forget_declarations()
    (stream := Stream("s")).group("g", breaker=False)
    stream.handler("t", group="g")(call)
    assert "has an open breaker" not in page(boss, detail)


@pytest.mark.parametrize("path", ["overview/pause/", "overview/probe/", "scheduledevent/tick/"])
def test_a_button_after_a_login_has_expired(world, boss, path):
    assert "Press the button again" in follow(boss.get(BASE + path))


def test_a_nonce_only_policy_allows_our_files(world, boss, settings):
    csp = pytest.importorskip("django.utils.csp")
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.middleware.csp.ContentSecurityPolicyMiddleware",
    ]
    settings.SECURE_CSP = {"default-src": [csp.CSP.NONCE]}
    for path in ("overview/", "timeline/", "pendingentry/"):
        response = boss.get(BASE + path)
        (nonce,) = re.findall("nonce-([^']*)", response["Content-Security-Policy"])
        assert (
            re.findall(r'streams_app/admin\.\w+"[^>]* nonce="([^"]*)', response.text) == [nonce] * 2
        )


def test_decided_letters_have_filters_and_no_buttons_and_the_overtaken_are_named(world, boss):
    stream, broken = world.declare(), {"broken_until": "/nonexistent"}
    for name, key, data in (("late", "a", broken), ("newer", "a", {}), ("fine", "b", broken)):
        stream.publish("gone", data, key=key, business_id=name)
    testing.drain()
    assert "out of order. (gone late)" in act(boss, "deadletter/", "replay")
    testing.drain()
    act(boss, "deadletter/", "discard")
    assert "type=gone" in page(boss, "deadletter/?state=all")
    assert ">Replay<" not in page(boss, "deadletter/causes/?state=all")


def test_a_schedule_shows_its_last_run_and_can_be_run_once(world, boss):
    stream = world.declare(max_attempts=1)
    stream.schedule("nightly", {"fails": 1}, cron="0 3 * * *")
    markup = page(boss, "scheduledevent/")
    assert "none on record" in markup and "Run now" not in page(
        staff("view_scheduledevent"), "scheduledevent/"
    )
    assert "Published nightly" in press(boss, markup, "Run now")
    assert "has run or changed" in press(boss, markup, "Run now")
    testing.drain()
    assert "dead letter: ValueError" in words(page(boss, "scheduledevent/"))
    assert OutboxEvent.objects.filter(type="nightly", key=F("event_id")).count() == 1
