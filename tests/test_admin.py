import html
import json
import re

import pytest
from django.contrib.auth.models import Permission, User
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from streams_app import Stream
from streams_app.models import (
    DeadLetter,
    FailedEvent,
    HandlerState,
    OperatorAction,
    OutboxEvent,
    ProcessedEvent,
    ScheduledEvent,
)
from tests.urls import ops_site
from tests.world import publish_numbers

BASE = "/admin/streams_app/"
MARKUP = "<script>alert(1)</script>"
LISTS = [model._meta.model_name for model in ops_site._registry]


def staff(*codenames):
    user = User.objects.create(username=f"user{User.objects.count()}", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
    client = Client()
    client.force_login(user)
    return client


@pytest.fixture
def boss(world, admin_client):
    return admin_client


def page(client, path):
    response = client.get(path if path.startswith("/") else BASE + path)
    assert response.status_code == 200
    return response.content.decode()


def act(client, path, action, ids=None, between=lambda: None, **ticked):
    """Choose an action as the list does, then send the confirmation page's own form."""
    chosen = {
        "action": action,
        "index": 0,
        "select_across": int(ids is None),
        "_selected_action": ids or [0],
    }
    question = client.post(BASE + path, chosen).content.decode()
    between()
    form = {}
    for name, value in re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', question):
        form.setdefault(name, []).append(value)
    assert client.post(BASE + path, form | ticked).status_code == 302
    return question


def entry_link(client):
    return html.unescape(
        re.search(r'href="([^"]*/entry/\?[^"]*)"', page(client, "pendingentry/"))[1]
    )


@pytest.fixture
def everything(world):
    """One hostile event in each state."""
    stream = Stream("s")

    @stream.handler("*", group="g", max_attempts=2, backoff=[3600])
    def handle(event):
        if event.key in ("dead", "retry"):
            raise ValueError(f"{MARKUP} {event.data['user']['password']}")

    data = {"note": MARKUP, "user": {"password": "hunter2"}, "url": "redis://u:hunter2@h"}
    for key in ("dead", "done"):
        stream.publish(MARKUP, data, business_id=f"{MARKUP}{key}", key=key)
    world.redis().xadd("s", {"data": '{"api_key": "hunter2", oops', "token": "hunter2"})
    world.burst()
    FailedEvent.objects.filter(state="waiting").update(due_at=0)
    stream.publish(MARKUP, data, key="retry")
    world.burst()
    stream.publish(MARKUP, data, key="later", delay=3600)
    stream.publish(MARKUP, data, business_id=MARKUP)
    world.relay()
    world.strand(consumer=MARKUP)
    world.command("stream_group", "resume", "s", "g")
    rows = {
        "deadletter": DeadLetter.objects.all(),
        "failedevent": FailedEvent.objects.filter(state="waiting"),
        "outboxevent": OutboxEvent.objects.all(),
        "scheduledevent": ScheduledEvent.objects.all(),
        "processedevent": ProcessedEvent.objects.all(),
        "operatoraction": OperatorAction.objects.all(),
    }
    assert all(rows.values())
    paths = [f"{name}/" for name in LISTS] + ["deadletter/causes/"]
    paths += [f"{name}/{row.id}/change/" for name, found in rows.items() for row in found]
    paths += [f"deadletter/{row.id}/edit/" for row in rows["deadletter"]]
    return [*paths, *(f"timeline/?q={key}" for key in ("dead", "done", "retry", "later", MARKUP))]


@pytest.mark.parametrize("base", [BASE, "/ops/streams_app/"])
def test_every_page_escapes_masks_and_has_nothing_inline(boss, everything, base):
    entry = entry_link(boss).replace(BASE, "")
    for path in [*everything, entry]:
        text = page(boss, base + path)
        assert "hunter2" not in text, path
        assert not re.search(
            r"<script(?![^>]* src=)|<style| style=|(src|href)=\"(https?:)?//", text
        ), path
        assert (BASE in text, "Night shift" in text) == (base == BASE, base != BASE), path


def test_each_page_needs_its_own_permission(boss, everything):
    paths = [*everything, entry_link(boss).replace(BASE, "")]
    for name in LISTS:
        client = staff(f"view_{name}")
        for path in paths:
            allowed = path.startswith(name) and "/edit/" not in path
            assert client.get(BASE + path).status_code == (200 if allowed else 403), (name, path)
    assert Client().get(BASE + "overview/").status_code == 302


def test_viewing_does_not_allow_acting(boss, everything, world):
    client, entry = staff(*(f"view_{name}" for name in LISTS)), entry_link(boss)
    before = world.command("dumpdata", "streams_app"), world.pending()[0]["consumer"]
    confirmed = {"index": 0, "select_across": 1, "_selected_action": [0], "as_of": 10**17}
    for name in ("deadletter", "failedevent", "scheduledevent"):
        for action in ("replay", "discard", "run_now", "cancel", "delete_selected"):
            client.post(f"{BASE}{name}/", {**confirmed, "action": action})
    for action in ("release", "bury"):
        assert client.post(entry, {"action": action}).status_code == 403
        boss.get(f"{entry}&action={action}")
    pause = {"stream": "s", "group": "g", "paused": 1}
    assert client.post(f"{BASE}overview/pause/", pause).status_code == 403
    assert client.post(f"{BASE}overview/probe/", pause).status_code == 403
    assert boss.get(f"{BASE}overview/pause/", pause).status_code == 405
    assert client.get(f"{BASE}outboxevent/?data__contains=hunter").status_code == 400
    assert (world.command("dumpdata", "streams_app"), world.pending()[0]["consumer"]) == before


def test_pages_say_so_when_redis_is_down(own_redis, boss, everything):
    own_redis.stop()
    for path in everything:
        page(boss, path)
    for path in ("overview/", "pendingentry/"):
        assert "Redis is unreachable" in page(boss, path)


def test_queries_do_not_grow_with_the_rows(world, boss):
    stream = world.declare(max_attempts=1)

    def add_and_count(count):
        publish_numbers(stream, range(count), fails=1)
        publish_numbers(stream, range(count))
        world.burst()
        publish_numbers(stream, range(count), keys=1000)
        world.relay()
        counts = []
        for path in [*(f"{name}/" for name in LISTS), "deadletter/causes/", "timeline/?q=k0"]:
            with CaptureQueriesContext(connection) as queries:
                page(boss, path)
            counts.append(len(queries))
        return counts

    assert add_and_count(2) == add_and_count(60)


def test_replay_and_discard_a_selection_or_a_filter(world, boss):
    stream, fix = world.declare(), world.latch()
    publish_numbers(stream, range(4), keys=2, broken_until=str(fix.path))
    publish_numbers(stream, [4], keys=2)
    world.burst()
    act(boss, "deadletter/?cause=no+such+cause", "discard")
    assert DeadLetter.objects.count() == 4
    act(boss, "deadletter/", "discard", [DeadLetter.objects.order_by("id").last().id])
    assert "already been applied" not in act(boss, "deadletter/?q=+k1", "replay")
    world.burst()

    def one_more_dies():
        publish_numbers(stream, [5], broken_until=str(fix.path))
        world.burst()

    assert "too long ago to tell (for 2 of" in act(
        boss, "deadletter/", "replay", between=one_more_dies
    )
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
        ("admin", "discard", 0),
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
    link = re.search(r'href="([^"]*)">far<', page(boss, "deadletter/?database=other"))[1]
    assert "failure 1" in page(boss, link)
    act(boss, "deadletter/?database=other", "discard")
    assert not DeadLetter.objects.using("other").exists()


def editor(client):
    path = f"{BASE}deadletter/{DeadLetter.objects.get().id}/edit/"
    return path, html.unescape(
        re.search(r"(?s)<textarea[^>]*>(.*)</textarea>", page(client, path))[1]
    )


def test_edit_and_replay_keeps_hidden_values_and_the_original(world, boss):
    stream, seen = Stream("s"), []
    stream.handler("t", group="g", max_attempts=1)(lambda e: seen.append((1 / e.data["n"], e.data)))
    original = {"n": 0, "users": [{"token": "hunter2"}]}
    stream.publish("t", original, business_id="b")
    world.burst()
    path, shown = editor(boss)
    for bad, message in [
        ("{", "not valid JSON"),
        ('{"n":1,"n":2}', "twice"),
        ('{"x":"********"}', "hidden value"),
    ]:
        assert message in boss.post(path, {"payload": bad}).content.decode()
    assert (
        boss.post(
            path, {"payload": shown.replace('"n": 0', '"n": 1').replace("\n", "\r\n")}
        ).status_code
        == 302
    )
    stream.publish("t", original, business_id="b")
    world.burst()
    assert (seen, DeadLetter.objects.count()) == ([(1, original | {"n": 1})], 0)
    assert (
        json.dumps(original, separators=(",", ":")).encode()
        in FailedEvent.objects.get().original_entry().fields
    )


def test_an_entry_without_its_business_id_can_be_mended(world, boss):
    world.declare(stream={"business_id_field": "order"})
    world.redis().xadd("s", {"n": 1})
    world.burst()
    path, shown = editor(boss)
    assert "no &#x27;order&#x27; field" in boss.post(path, {"payload": shown}).content.decode()
    boss.post(path, {"payload": '{"n": "1", "order": 10086}'})
    world.burst()
    assert (world.effects(), ProcessedEvent.objects.get().business_id) == ([1], "10086")


def test_the_pel_is_filtered_and_paged_across_groups(world, boss):
    world.declare(group="h")
    publish_numbers(world.declare(), range(70))
    world.relay()
    ids = world.strand(60, "a") + world.strand(10, "b") + world.strand(45, "c", group="h")
    world.redis().xclaim("s", "g", "b", 0, ids[60:63], idle=10**6, justid=True)

    def listed(path):
        text = page(boss, path)
        more = re.search(r'href="([^"]*)">Next page', text)
        return re.findall(r">(\d+-\d+)</a>", text) + (
            listed(html.unescape(more[1])) if more else []
        )

    assert listed("pendingentry/") == ids
    assert listed("pendingentry/?group=g&consumer=a") == ids[:60]
    assert listed("pendingentry/?stream=s&idle=600") == ids[60:63]
    assert "Enter a number" in page(boss, "pendingentry/?idle=long")


@pytest.mark.parametrize(("action", "effects", "dead"), [("release", [0, 1], 0), ("bury", [1], 1)])
def test_a_pending_entry_is_released_or_buried_with_a_record(world, boss, action, effects, dead):
    publish_numbers(world.declare(on_dead=True), range(2))
    world.relay()
    world.strand()
    link = entry_link(boss)
    boss.post(link, {"action": action})
    world.burst()
    assert (world.effects(), DeadLetter.objects.count(), world.pending()) == (effects, dead, [])
    assert (len(world.effects("on_dead")), OperatorAction.objects.get().count) == (dead, 1)
    assert "no longer pending" in boss.post(link, {"action": action}, follow=True).content.decode()


@pytest.mark.parametrize(
    ("action", "effects", "dead"), [("run_now", [0, 1, 2], 0), ("cancel", [], 1)]
)
def test_retrying_and_scheduled_events_run_now_or_are_cancelled(world, boss, action, effects, dead):
    stream = world.declare(backoff=[3600])
    publish_numbers(stream, [0], fails=1)
    publish_numbers(stream, [1])
    stream.publish("t", {"n": 2}, key="k0", delay=3600)
    world.burst()
    act(boss, "failedevent/", action, [FailedEvent.objects.get(attempts=1).id])
    act(boss, "scheduledevent/", action)
    world.burst()
    assert (world.effects(), DeadLetter.objects.count(), ScheduledEvent.objects.count()) == (
        effects,
        dead,
        0,
    )


def test_the_timeline_shows_each_groups_outcome(world, boss):
    for group, options in {
        "once": {"once_per": "order"},
        "failing": {"max_attempts": 1, "options": {"strict": False}},
        "deaf": {"types": ["x"]},
    }.items():
        stream = world.declare(group=group, **options)
    for _ in range(2):
        stream.publish(
            "t", {"order": 1, "only": "failing", "fails": 1}, business_id="pay-1", key="10086"
        )
    world.burst()
    stream.publish("t", {"order": 2}, key="10086")
    world.relay()
    world.strand(group="once")

    def outcomes(term):
        return re.findall(
            r'<strong>(\w+)</strong>\s*<\w+ class="streams-tag[^>]*>([^<]*)',
            page(boss, f"timeline/?q={term}"),
        )

    common = [("failing", "dead letter: ValueError: failure 1")]
    paid = [*common, ("once", "processed"), *common, ("once", "skipped as a duplicate")]
    assert outcomes("pay-1") == paid
    assert "Not subscribed: deaf" in page(boss, "timeline/?q=pay-1")
    assert outcomes("10086") == [
        *paid,
        ("failing", "not read yet"),
        ("once", "pending with gone"),
    ]


def test_the_overview_names_trouble_and_pauses_groups(world, boss):
    stream = world.declare()
    assert "No worker is alive. Nothing is waiting yet." in page(boss, "overview/")
    publish_numbers(stream, range(3))
    world.burst()
    publish_numbers(stream, [3])
    world.relay()
    text = boss.post(
        f"{BASE}overview/pause/", {"stream": "s", "group": "g", "paused": 1}, follow=True
    ).content.decode()
    assert all(part in text for part in ("no worker is alive", "is paused", "3 done", "4 sent"))
    assert "Healthy" not in text


def test_the_overview_shows_an_open_breaker_and_probes_it(world, boss):
    publish_numbers(world.declare(backoff=[3600]), range(12), keys=12, fails=1)
    world.burst()
    HandlerState.objects.update(next_probe_at=2**55)
    text = page(boss, "overview/")
    assert all(part in text for part in ("after: ValueError: failure 1", "Probe now"))
    assert "Healthy" not in text
    assert "when the handler&#x27;s breaker closes" in page(boss, "failedevent/")
    probe = {"stream": "s", "group": "g"}
    assert "is due now" in boss.post(f"{BASE}overview/probe/", probe, follow=True).content.decode()
    assert HandlerState.objects.get().next_probe_at.year < 3000
