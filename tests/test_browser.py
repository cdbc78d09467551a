import json
import os
import shutil
from urllib.parse import quote

import pytest
from django.db import connections
from playwright.sync_api import expect, sync_playwright

from streams_app import Stream
from streams_app.models import DeadLetter
from tests import crowded
from tests.pages import BASE
from tests.world import publish_numbers

pytestmark = pytest.mark.once


def click(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name).first.click()


@pytest.fixture
def page(world, admin_user, monkeypatch, live_server):
    # Playwright runs an event loop in this thread, though no test code runs inside it.
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    with sync_playwright() as playwright:
        found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
        path = next(filter(None, found), None)
        browser = playwright.chromium.launch(
            executable_path=path, channel=None if path else "chrome"
        )
        page = browser.new_page(base_url=live_server.url)
        page.set_default_timeout(20_000)
        page.goto("/admin/login/")
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password", exact=False).first.fill("password")
        click(page, "Log in")
        yield page
        browser.close()
        connections.close_all()


def test_from_the_overview_to_a_replay_and_a_release(world, page):
    stream, fix = world.declare(), world.latch()
    stream.publish("order.paid", {"n": 0, "broken_until": str(fix.path)}, business_id="10086")
    world.burst()
    fix.open()
    publish_numbers(stream, [1])
    world.relay()
    (entry_id,) = world.strand()
    world.configure(CLAIM_AFTER=600)
    world.worker()

    page.goto("/admin/streams_app/overview/")
    expect(page.get_by_text("1 dead letter.")).to_be_visible()
    page.get_by_role("link", name="Dead letters").last.click()
    page.locator("#content-main").get_by_role("link", name="Reject at").click()
    page.get_by_role("link", name="10086").click()
    expect(page.locator("pre").last).to_contain_text("Still broken.")
    page.get_by_role("button", name="Replay").click()
    expect(page.get_by_text("Dead letters to replay: 1.")).to_be_visible()
    page.get_by_role("button", name="Replay").click()
    world.wait_for_effects(1)

    page.goto("/admin/streams_app/overview/")
    page.get_by_label("What happened to").fill("10086")
    page.get_by_role("button", name="Search").click()
    expect(page.get_by_text("processed, after a replay by admin")).to_be_visible()

    page.get_by_role("link", name="Pending entries").click()
    page.get_by_role("link", name=entry_id).click()
    page.get_by_role("button", name="Release to live workers").click()
    world.wait_for_effects(2)
    assert world.effects() == [0, 1]


@pytest.mark.slow
def test_secrets_stay_hidden_and_in_place_when_two_operators_edit(world, page):
    stream, charged = Stream("s"), []

    @stream.handler("t", group="g", max_attempts=1)
    def charge(event):
        if (first := event.data["cards"][0])["month"] > 12:
            raise ValueError(f"402 for url: /pay/{quote(first['token'])}?api_key=Zq9-ours")
        charged.append(event.data["cards"])

    cards = [{"month": 13, "token": "Zq9/first"}, {"month": 14, "token": "Zq9/second"}]
    stream.publish("t", {"cards": cards}, business_id="10086")
    world.burst()
    row = DeadLetter.objects.get()
    for path in ("deadletter/causes/", "timeline/?q=10086", f"deadletter/{row.id}/change/"):
        page.goto(BASE + path)
        expect(page.locator("#content")).to_contain_text("/pay/********?api_key=********")
        assert not any(f"Zq9{mark}" in page.content() for mark in "-/%")

    page.get_by_role("link", name="Edit and replay").click()
    editor = page.get_by_label("The payload, as JSON")
    shown = json.loads(editor.input_value())["cards"]
    rival = page.context.browser.new_context(storage_state=page.context.storage_state()).new_page()
    rival.goto(page.url)
    editor.fill(json.dumps({"cards": [shown[1] | {"month": 2}, shown[0] | {"month": 1}]}))
    click(page, "Replay with this payload")
    click(rival, "Replay with this payload")
    expect(rival.get_by_role("alert")).to_contain_text("Your edit was not applied")
    world.burst()
    assert charged == [[{"month": 2, "token": "Zq9/second"}, {"month": 1, "token": "Zq9/first"}]]


@pytest.mark.slow
def test_one_message_of_a_cause_is_discarded(world, page):
    stream = Stream("s")

    @stream.handler("t", group="g", max_attempts=1)
    def fail(event):
        raise OSError(f"{event.data['status']} from the carrier")

    for status in (404, 404, 402, 503):
        stream.publish("t", {"status": status})
    world.burst()
    page.goto(f"{BASE}deadletter/causes/")
    click(page, "Discard: OSError at")
    expect(page.get_by_role("rowheader")).to_contain_text(["404", "503", "402"])
    page.get_by_role("link", name="No, take me back").click()
    click(page, "Discard: OSError: 404")
    click(page, "Discard")
    expect(page.locator(".streams-cause li")).to_contain_text(["503", "402"])
    assert DeadLetter.objects.count() == 2


@pytest.mark.slow
def test_the_pel_from_the_keyboard_keeps_its_filter_and_page(world, page):
    publish_numbers(world.declare(), range(70), keys=70)
    world.relay()
    ids = world.strand(60, "a")
    world.strand(10, "b")
    page.goto(f"{BASE}pendingentry/")
    expect(page.get_by_text("Pending entries: 70.")).to_be_visible()
    page.get_by_role("link", name="a", exact=True).first.press("Enter")
    page.get_by_role("link", name="Next page").press("Enter")
    page.get_by_label(f"Select {ids[55]}").press("Space")
    second_page = page.url
    for _ in ("choose", "confirm"):
        with page.expect_navigation():
            page.get_by_role("button", name="Release to live workers").press("Enter")
    expect(page.get_by_text("Entries released: 1.")).to_be_visible()
    assert page.url == second_page
    page.get_by_label("Select all that match").check()
    click(page, "Move to dead letters")
    click(page, "Move to dead letters")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    assert (DeadLetter.objects.count(), len(world.pending())) == (59, 11)


OFF_SCREEN = """() => [...document.querySelectorAll("#content :is(td, th, a, button, pre, h1, li)")]
    .filter(e => e.checkVisibility())
    .filter(e => e.getBoundingClientRect().right > innerWidth + 1 || (
        e.matches("pre, h1") && e.scrollWidth > e.clientWidth + 1))
    .map(e => e.outerHTML.slice(0, 120))
    .concat([...document.querySelectorAll(".results, .module")]
        .filter(e => e.scrollWidth > e.clientWidth + 1).map(e => `${e.className} scrolls`))"""


@pytest.mark.slow
def test_every_page_fits_with_long_names(world, page):
    """With TEST_SCREENSHOTS set to a folder, this leaves a picture of each."""

    def check(name):
        for width, scheme in ((390, "dark"), (1024, "light"), (1280, "dark")):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            if folder := os.environ.get("TEST_SCREENSHOTS"):
                page.screenshot(path=f"{folder}/{width}-{name}.png", full_page=True)
            cut_off[name, width] = page.evaluate(OFF_SCREEN)[:2]

    cut_off = {}
    for name, path in crowded.fill(world).items():
        assert page.goto(BASE + path).ok
        check(name)
    page.goto(f"{BASE}deadletter/causes/")
    click(page, "Discard")
    check("confirm")
    assert {place: found for place, found in cut_off.items() if found} == {}


@pytest.mark.slow
def test_the_overview_refreshes_in_place_and_charts_read_out_under_a_strict_policy(world, page):
    def with_policy(route):
        response = route.fetch()
        policy = {"Content-Security-Policy": "default-src 'self'"}
        route.fulfill(response=response, headers=response.headers | policy)

    streams = [world.declare(f"s{n}", max_attempts=1) for n in range(10)]
    world.burst()
    page.clock.install()
    page.route("**/overview/**", with_policy)
    page.on(
        "console", lambda message: errors.append(message.text) if "Policy" in message.text else None
    )
    errors = []
    page.goto(f"{BASE}overview/")
    page.get_by_label("What happened to").fill("half a wo")
    page.locator("#idle-groups-summary").press("Enter")
    (pause := page.get_by_role("button", name="Pause: s3/g")).focus()
    streams[7].publish("t", {"fails": 1})
    world.burst()
    page.clock.fast_forward(11_000)
    expect(page.get_by_text("1 dead letter.")).to_be_visible()
    expect(pause).to_be_focused()
    expect(page.get_by_label("What happened to")).to_have_value("half a wo")

    page.get_by_role("link", name="s7/g").press("Enter")
    page.get_by_role("link", name="Week").press("Enter")
    page.get_by_role("img", name="Events").press("ArrowLeft")
    expect(page.locator("#chart-1-1 + output")).to_contain_text("done 0, failed 1")
    assert errors == []
