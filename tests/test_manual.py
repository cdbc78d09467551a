"""The manual's examples run as they are written."""

import os
import re
import subprocess
import sys
from dataclasses import fields

import pytest

from streams_app import testing
from streams_app.conf import Settings
from tests import manual
from tests.world import ROOT
from tools.redis_servers import RedisServer

pytestmark = pytest.mark.once


@pytest.mark.django_db(databases="__all__")
def test_a_celery_task_as_a_handler(monkeypatch, mailoutbox):
    recipe = manual.load(monkeypatch, "docs/celery.md", "A task as a handler")
    for _ in range(2):
        recipe.ask_for_receipt("7", "ada@example.com")
    testing.drain()
    assert [(mail.subject, mail.to) for mail in mailoutbox] == [("Order 7", ["ada@example.com"])]


def test_the_quickstart_and_the_readme(tmp_path):
    environment = {n: v for n, v in os.environ.items() if n != "DJANGO_SETTINGS_MODULE"}

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=environment,
            text=True,
            capture_output=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    def write(block):
        """Its first line names its file."""
        name, _, where = block.removeprefix("# ").partition("\n")[0].partition(".py")
        with (tmp_path / f"{name}.py").open("a" if "at the end" in where else "w") as file:
            file.write(block.replace("redis://localhost:6379/0", redis.url))

    def consume():
        log = run("manage.py", "stream_consume", "--burst")
        return re.findall(r"(processed|duplicate|dead) orders/shipping order.paid", log)

    with RedisServer() as redis:
        run("-m", "django", "startproject", "mysite", ".")
        run("manage.py", "startapp", "shop")
        for language, block in manual.blocks("docs/quickstart.md"):
            if language == "python" and block.startswith("# "):
                write(block)
        run("manage.py", "makemigrations", "shop")
        run("manage.py", "migrate")
        run("manage.py", "shell", "-c", manual.python_under("docs/quickstart.md", "Publish"))
        assert sorted(consume()) == ["dead", "duplicate", "processed"]
        assert "Ran 1 test" in run("manage.py", "test")

        write(manual.python_under("README.md", "django-streams-app"))
        run("manage.py", "shell", "-c", "Order.objects.create(number='7', status='paid')")
        assert consume() == ["processed"]


def test_every_setting_is_described():
    rows = re.findall(r"(?m)^\| `([A-Z_]+)` \|[^|]+\| \S", (ROOT / "docs/settings.md").read_text())
    assert sorted(rows) == sorted(setting.name.upper() for setting in fields(Settings))


def test_every_link_leads_to_a_page_and_a_heading():
    broken = []
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
