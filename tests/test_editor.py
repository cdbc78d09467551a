"""Editing a dead letter whose secrets are hidden."""

import html
import json
import re

import pytest

from streams_app import Stream
from streams_app.core.entries import Entry
from streams_app.errors import Refused
from streams_app.models import (
    DeadLetter,
    ProcessedEvent,
    StoredEvent,
)
from streams_app.operations import payloads
from streams_app.operations.editing import Editor
from tests.pages import BASE, page
from tests.world import publish_numbers

CARDS = {"cards": [{"last": 1, "token": "first-secret"}, {"last": 2, "token": "second-secret"}]}


def editor_of(data):
    text = data if isinstance(data, str) else json.dumps(data)
    fields = [b"specversion", b"1.0", b"id", b"1", b"source", b"x", b"type", b"t"]
    return Editor("s", Entry(-1, "1-0", [*fields, b"data", text.encode()]), frozenset())


def after_edit(data, change):
    editor = editor_of(data)
    assert "secret" not in editor.text()
    return payloads.content("s", editor.edited_entry(change(editor.text())))


def as_data(change):
    return lambda text: json.dumps(change(json.loads(text)))


def test_swapped_and_changed_items_keep_their_own_secrets():
    def swap(data):
        return {"cards": [card | {"last": card["last"] + 10} for card in data["cards"][::-1]]}

    assert after_edit(CARDS, as_data(swap)) == swap(CARDS)


def test_an_item_can_be_deleted_and_a_secret_replaced():
    assert after_edit(CARDS, as_data(lambda d: {"cards": d["cards"][1:]})) == {
        "cards": CARDS["cards"][1:]
    }
    cards = after_edit(CARDS, lambda text: text.replace("********(1)", "new"))["cards"]
    assert [card["token"] for card in cards] == ["new", "second-secret"]


@pytest.mark.parametrize(
    "broken",
    [
        '{"n": 1, "token": "a \\"secret\\"",}',
        '{"tokens": ["a-secret", "b-secret",], "n": 1}',
        '{"url": "https://h/?token=a%2Fsecret&n=1", "pin_token": 1234,}',
    ],
)
def test_a_comma_beside_a_hidden_value_can_be_deleted(broken):
    def mend(text):
        return text.replace(",}", "}").replace(",]", "]")

    assert after_edit(broken, mend) == json.loads(mend(broken))


@pytest.mark.parametrize(
    ("old", "new", "refusal"),
    [
        ('"token": "********(1)"', '"note": "********(1)"', "moved to another field"),
        ("?token=", "?note=", "moved to another field"),
        ("(2)", "(1)", "copied"),
        ("(2)", "(9)", "copied"),
        ("********(1)", "*******(1)", "was changed"),
        ("********(1)", "********", "was changed"),
        ("********(1)", "********(1) ", "moved"),
    ],
)
def test_no_edit_reveals_moves_or_loses_a_secret(old, new, refusal):
    with pytest.raises(Refused, match=refusal):
        after_edit(CARDS | {"url": "http://h/?token=secret"}, lambda text: text.replace(old, new))


def test_text_can_be_added_after_a_secret_in_a_string():
    data = {"dsn": "host=h password=a-secret", "note": "********(1)"}
    edited = after_edit(data, lambda text: text.replace("(2)", "(2) port=5432"))
    assert edited == data | {"dsn": "host=h password=a-secret port=5432"}


def test_a_copy_of_a_replaced_secret_stays_hidden(world, boss):
    data = {"fails": 1, "password": "first-secret", "body": "Your login is first-secret"}
    world.declare(max_attempts=1).publish("t", data)
    world.burst()
    path, shown = editor(boss)
    boss.post(path, {"payload": shown.replace("********(1)", "another")})
    world.burst()
    assert "Your login is ********(2)" in editor(boss)[1]


def test_stars_in_the_payload_itself_are_no_hidden_value():
    data = {"card": "************4242", "token": "a-secret", "n": 1}
    assert after_edit(data, lambda text: text.replace("********(1)", "b")) == data | {"token": "b"}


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
        ('{"x":"********(1)"}', "moved to another field"),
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
        in StoredEvent.objects.get().original_entry().fields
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


def test_the_second_of_two_editors_is_told(world, boss):
    publish_numbers(world.declare(max_attempts=1), [0], fails=1)
    world.burst()
    path, _ = editor(boss)
    version = re.search(r'name="version" value="(\d+)"', page(boss, path))[1]
    first = {"payload": '{"n": 1, "fails": 1}', "version": version}
    assert boss.post(path, first).status_code == 302
    for _ in ("while it waits", "once it has died again"):
        answer = boss.post(path, {"payload": '{"mine": 2}', "version": version}).content.decode()
        assert "Your edit was not applied" in answer
        assert "mine" in answer
        world.burst()
    assert payloads.content("s", DeadLetter.objects.get().entry())["n"] == 1


@pytest.mark.slow
def test_a_payload_of_900_kb_can_be_edited(world, boss):
    data = {"fails": 1, "token": "a-secret", "rows": [[[[[[["/" * 25]]]]]] for _ in range(22_000)]}
    world.declare(max_attempts=1).publish("t", data)
    world.burst()
    path, shown = editor(boss)
    assert 'enctype="multipart/form-data"' in page(boss, path)
    assert boss.post(path, {"payload": shown.replace("fails", "n")}).status_code == 302
    world.burst()
    assert world.effects() == [1]
