"""The manual's examples run as they are written."""

import pytest

from streams_app import testing
from tests import manual

pytestmark = pytest.mark.once


@pytest.mark.django_db(databases="__all__")
def test_a_celery_task_as_a_handler(monkeypatch, mailoutbox):
    recipe = manual.load(monkeypatch, "docs/celery.md", "A task as a handler")
    for _ in range(2):
        recipe.ask_for_receipt("7", "ada@example.com")
    testing.drain()
    assert [(mail.subject, mail.to) for mail in mailoutbox] == [("Order 7", ["ada@example.com"])]
