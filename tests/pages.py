"""Use the admin as a browser would."""

import html
import re

from django.contrib.auth.models import Permission, User
from django.test import Client
from django.utils.html import strip_tags

BASE = "/admin/streams_app/"


def staff(*codenames):
    user = User.objects.create(username=f"user{User.objects.count()}", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
    client = Client()
    client.force_login(user)
    return client


def page(client, path):
    response = client.get(path if path.startswith("/") else BASE + path)
    assert response.status_code == 200
    return response.content.decode()


def words(markup):
    return " ".join(html.unescape(strip_tags(markup)).split())


def link(markup, text):
    return html.unescape(re.search(rf'href="([^"]*)"[^>]*>{re.escape(text)}', markup)[1])


def follow(response):
    """What the page that an action returns to says."""
    assert response.status_code == 302, words(response.content.decode())
    return words(page(response.client, response.url))


def ask(client, path, chosen):
    """Return the confirmation page, and a function that sends its own form."""
    address = path if path.startswith("/") else BASE + path
    question, form = client.post(address, chosen).content.decode(), {}
    for name, value in re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', question):
        form.setdefault(name, []).append(html.unescape(value))
    return question, lambda **ticked: client.post(address, form | ticked)


def choice(action, ids=None):
    """What a list sends for these rows, or for all that match."""
    across = int(ids is None)
    return {"action": action, "index": 0, "select_across": across, "_selected_action": ids or [0]}


def act(client, path, action, ids=None, between=lambda: None, **ticked):
    """Choose an action and confirm it. Return the words of the question and of the answer."""
    question, confirm = ask(client, path, choice(action, ids))
    between()
    return question + follow(confirm(**ticked))


def entry_link(client):
    return html.unescape(
        re.search(r'href="([^"]*/entry/\?[^"]*)"', page(client, "pendingentry/"))[1]
    )
