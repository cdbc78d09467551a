import shutil

import pytest
from django.db import connections
from playwright.sync_api import expect, sync_playwright

from tests.world import publish_numbers

pytestmark = pytest.mark.once


@pytest.fixture
def page(monkeypatch, live_server):
    # Playwright runs an event loop in this thread, though no test code runs inside it.
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    with sync_playwright() as playwright:
        found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
        path = next(filter(None, found), None)
        browser = playwright.chromium.launch(
            executable_path=path, channel=None if path else "chrome"
        )
        yield browser.new_page(base_url=live_server.url)
        browser.close()
        connections.close_all()


def test_from_the_overview_to_a_replay_and_a_release(world, admin_user, page):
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
    page.get_by_label("Username").fill("admin")
    page.get_by_label("Password", exact=False).first.fill("password")
    page.get_by_role("button", name="Log in").click()
    expect(page.get_by_text("1 dead letter.")).to_be_visible()
    page.get_by_role("link", name="Fix the cause").click()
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
    expect(page.get_by_text("replayed by admin")).to_be_visible()

    page.get_by_role("link", name="Pending entries").click()
    page.get_by_role("link", name=entry_id).click()
    page.get_by_role("button", name="Release to live workers").click()
    world.wait_for_effects(2)
    assert world.effects() == [0, 1]
