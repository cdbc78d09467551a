import hashlib
import html
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote, quote_plus

import httpx
import pydantic
import pytest
import requests
from django.db import connection, transaction
from hypothesis import given, settings
from hypothesis import strategies as st

from streams_app import Stream
from streams_app.core import secrets
from streams_app.core.masking import mask, mask_error, mask_traceback, secrets_in
from streams_app.models import DeadLetter, HandlerState, OutboxEvent
from tests.pages import ask, choice, page, staff

SECRET = "Zq9/x+Zq9 é&Zq9=\"Zq9'"


class TokenExpired(Exception):
    pass


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("for url: http://h/?n=1&token=a,b&m=2", "for url: http://h/?n=1&token=********&m=2"),
        ("for url 'http://h/?api-key=ab'", "for url 'http://h/?api-key=********'"),
        ("?next=%2Fa%3Ftoken%3Dab%26n%3D1&m=2", "?next=%2Fa%3Ftoken%3D********%26n%3D1&m=2"),
        ("?user%5Bpassword%5D=ab&n=1", "?user%5Bpassword%5D=********&n=1"),
        (r'"{\"token\": \"a, b\", \"n\": 1}"', r'"{\"token\": \"********\", \"n\": 1}"'),
        ('{"tokens": ["a", 12, "c', '{"tokens": ["********", ********, "********'),
        ('{"secret" :\n  {"a": "b"}, "n": 1', '{"secret" :\n  {"********": "********"}, "n": 1'),
        ("{b'token': b'ab'}", "{b'token': b'********'}"),
        ("[('authorization', 'Basic ab')]", "[('authorization', '********')]"),
        ("Authorization: Bearer a b\nAccept: x", "Authorization: ********\nAccept: x"),
        ("sent Bearer abcdefgh.ij", "sent Bearer ********"),
        ("sent BEARER  abcdefgh.ij", "sent BEARER  ********"),
        ("Command 'a --password b,c -v' failed", "Command 'a --password ******** -v' failed"),
        ("a --api-key 'b c' --no-password --n 1", "a --api-key '********' --no-password --n 1"),
        ("Command '['a', '--token', 'b', '-v']'", "Command '['a', '--token', '********', '-v']'"),
        ("Key (token)=(ab) already exists", "Key (token)=(********) already exists"),
        ("<password>a, b</password>", "<password>********</password>"),
        ("redis://u:p@ss@h/0 https://abc@h", "redis://u:********@h/0 https://********@h"),
        (
            "https://sk_live_a:@h https://ghp_a:x-oauth-basic@h",
            "https://********@h https://********@h",
        ),
        (f"https://aws:{'a' * 900}@h", "https://aws:********@h"),
        ('token: " + a)\nE: password="ab"', 'token: "********"********"'),
        ('token: sent {"tokens": ["a", "b"]}', 'token: ********", "********"]}'),
        ("Key (token, user_id)=(ab, 1)", "Key (token, user_id)=(********, ********)"),
        ('<a:Password Type="t">ab</a:Password>', '<a:Password Type="t">********</a:Password>'),
        (
            '<a token="ab"><secret><![CDATA[c]]></secret>',
            '<a token="********"><secret>********</secret>',
        ),
        ("tokens[]=a&password[first]=b", "tokens[]=********&password[first]=********"),
        ('{"password.new": "ab"', '{"password.new": "********"'),
        ("Password=a,b&c;", "Password=********"),
        (
            "-----BEGIN PRIVATE KEY-----\na\nb\n-----END",
            "-----BEGIN PRIVATE KEY-----********-----END",
        ),
        (
            "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n\nb\n-----END",
            "-----BEGIN RSA PRIVATE KEY-----********-----END",
        ),
        (
            "-----BEGIN PGP PRIVATE KEY BLOCK-----\nb",
            "-----BEGIN PGP PRIVATE KEY BLOCK-----********",
        ),
        ("token=abcd, and abcd is unknown", "token=********, and ******** is unknown"),
    ],
)
def test_a_named_secret_is_hidden_and_the_rest_stays(text, masked):
    assert mask(text) == mask(masked) == masked


def test_a_long_word_in_a_sentence_is_searched_once():
    text, began = "Invalid token: it is " + "x" * 30_000, time.process_time()
    assert mask(text) == text
    assert time.process_time() - began < 1


@pytest.mark.parametrize(
    "text",
    [
        "jwt.InvalidTokenError: the signature is wrong",
        "TokenExpired: an hour ago",
        "KeyError: 'token'",
        "no match for reset/<token>/ among these",
        "if token == other: http://h:80/a@b",
    ],
)
def test_text_that_only_mentions_a_secret_stays(text):
    assert mask(text) == text


ESCAPES = [quote, quote_plus, json.dumps, repr, html.escape, lambda text: str(text.encode())]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["/", "+", " ", "é", "😀", "&", '"', "'", "=", "\n"]), max_size=4),
    st.lists(st.sampled_from(ESCAPES), max_size=2),
)
def test_a_known_secret_is_hidden_however_it_is_escaped(middle, escapes):
    secret = text = f"Zq9{''.join(middle)}Zq9"
    for escape in escapes:
        text = escape(text)
    assert "Zq9" not in mask(
        f"no such thing: /a/{text}/b", secrets_in({"user": {"api_key": secret}})
    )


def test_a_known_secret_is_hidden_when_an_error_cuts_it_short():
    secret = hashlib.sha512().hexdigest()
    known = secrets_in({"authorization": f"Token {secret}"})
    assert mask(f"row ({secret[:64]}...), '{secret[:24]}...{secret[-24:]}'", known) == (
        "row (********...), '********...********'"
    )


def test_data_hides_a_secret_that_another_field_repeats():
    data = {"token": "abcdefgh", "token_count": 1024, "url": "/hook/abcdefgh", "order": "1024"}
    assert mask(data) == data | dict.fromkeys(["token", "token_count"], "********") | {
        "url": "/hook/********"
    }


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(402)
        self.end_headers()
        self.wfile.write(json.dumps({"echo": json.dumps({"token": "Zq9-new"})}).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def service():
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def everything_shown(world):
    row = DeadLetter.objects.first()
    viewer = staff("view_deadletter", "view_timeline", "view_outboxevent", "view_overview")
    paths = ["overview/", "deadletter/", "deadletter/causes/", f"deadletter/{row.id}/change/"]
    paths += [f"outboxevent/{event.id}/change/" for event in OutboxEvent.objects.all()]
    texts = [page(viewer, path) for path in [*paths, f"timeline/?q={row.key}"]]
    decider = staff("view_deadletter", "discard_deadletter")
    texts.append(ask(decider, "deadletter/", choice("discard"))[0])
    for arguments in (["list"], ["list", "--by-cause"], ["export"], ["show", "--all"]):
        texts.append(world.command("stream_dlq", *arguments))
    shown = "".join(texts) + world.command("stream_status")
    return re.sub(r"\b[A-Za-z0-9]{64}\b", "", shown)  # A random CSRF token can spell anything.


@pytest.mark.parametrize("client", [requests, httpx])
@pytest.mark.slow
def test_real_http_errors_leak_nothing(world, service, client, caplog):
    stream = Stream("s")

    @stream.handler("t", group="g", max_attempts=2, backoff=[0])
    def handle(event):
        secret = event.data["api_key"]
        query = {"k": secret, "token": "Zq9-from-settings", "next": f"/?p={quote(secret)}"}
        response = client.get(f"{service}/{quote(secret)}", params=query)
        try:
            response.raise_for_status()
        except Exception as error:
            raise type("Refused", (Exception,), {})(f"{error} {response.text}") from error

    stream.publish("t", {"api_key": SECRET}, key="k")
    world.burst()
    world.relay()
    row, (announcement,) = DeadLetter.objects.get(), world.entries("s:dlq")
    assert "402" in row.error and "402" in announcement["data"] and "402" in caplog.text
    stored = [row.error, row.traceback, row.history, announcement["data"], caplog.text]
    for text in [*stored, everything_shown(world)]:
        assert "Zq9" not in text


def test_what_is_stored_in_clear_is_shown_masked(world):
    world.declare(max_attempts=1).publish("t", {"fails": 1, "token": SECRET}, key="k")
    world.burst()
    clear = f"HTTPError: /{quote(SECRET)}?token=Zq9-other"
    history = [{"time": "2027-01-01T00:00:00Z", "attempt": 1, "by": "w", "text": clear}]
    DeadLetter.objects.update(error=clear, traceback=clear, history=json.dumps(history))
    HandlerState.objects.update(opened_at=1, error="HTTPError: ?token=Zq9")
    shown = everything_shown(world)
    assert "HTTPError: /********?token=********" in shown
    assert "Zq9" not in shown


class Login(pydantic.BaseModel):
    password: pydantic.constr(max_length=3)
    user: str


def pydantic_error(secret):
    Login(password=secret, padding="x" * 60)


def pydantic_error_from_the_end(secret):
    Login(padding="x" * 60, password=secret, more="y" * 3)


def httpx_error(secret):
    httpx.Client().build_request("GET", f"http://127.0.0.1:{secret}/")


def driver_error(secret):
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(f"SELECT {'1 + ' * 30}1 FROM WHERE '{secret}' = '{'x' * 90}'")


def cut_by_hand(secret):
    raise ValueError(f"{secret[:15]}... and {secret[:4]}…{secret[-4:]} and {secret[:9]} failed")


@pytest.mark.django_db
@pytest.mark.parametrize(
    "fail", [pydantic_error, pydantic_error_from_the_end, httpx_error, driver_error, cut_by_hand]
)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(secret=st.text("QWXZJ", min_size=15, max_size=90))
def test_no_part_of_a_secret_shows_in_a_real_error(fail, secret):
    with pytest.raises(Exception) as raised:
        fail(secret)
    shown = mask_error(str(raised.value), secrets_in({"password": secret}))
    assert re.findall("[QWXZJ]{3,}", shown) == []


@pytest.mark.parametrize(
    "value",
    [
        "Cookie: theme=dark; sessionid=Zq9Zq9",
        {"headers": [{"name": "Authorization", "value": "Zq9Zq9"}]},
        {"headers": [["X-Api-Key", "Zq9Zq9"]]},
        "sent [{'name': 'Authorization', 'value': 'Zq9Zq9'}]",
        'sent [["X-Api-Key", "Zq9Zq9"]]',
        "Invalid token: it is Zq9Zq9Zq9, which has expired",
        "Invalid token: Zq9 is wrong",
        "Invalid token: ZqZq is wrong",
    ],
)
def test_headers_are_hidden_in_every_usual_form(value):
    assert "Zq" not in str(mask(value))


@pytest.mark.parametrize(
    "text", ["Invalid token: it expired on 2027-01-02", "password: must have 8 characters"]
)
def test_a_reason_stays_readable(text):
    assert mask(text) == text


def test_a_long_error_is_cut_before_it_is_masked(monkeypatch):
    lengths, find = [], secrets.find
    monkeypatch.setattr(secrets, "find", lambda t, known: lengths.append(len(t)) or find(t, known))
    body = "<a>token=Zq9Zq9</a>" * 100_000
    texts = [mask_error(body), mask_traceback(f"File a\n{body}\n" * 30 + "the end")]
    assert max(lengths) < 21_000 and "Zq9" not in "".join(texts) and texts[1].endswith("the end")


@pytest.mark.parametrize(
    ("url", "secret"),
    [
        ("https://hooks.example/services/T0000/B0000/{}", "aB3dEf9hIjKl2mNoPq7sTuVw"),
        ("https://chat.example/bot{}/sendMessage?x=1", "123456:AAHdqTcvCH1vGWJxfSeofSAs0K5PALD"),
        ("http://x.example:8080/api/webhooks/1/{}/slack", "x-Yz_kq8WmR2vN5tLb0cJd7HsAe4"),
    ],
)
def test_a_token_in_a_urls_path_is_hidden(url, secret):
    shown = mask(f"Server error '500' for url '{url.format(secret)}'")
    assert secret[-12:] not in shown and url.split("/")[2] in shown


@pytest.mark.parametrize(
    "path",
    [
        "orders/0193e9c4-7b7e-7c3a-9d2b-6f1e2a3b4c5d/lines",
        "wiki/List_of_HTTP_status_codes_in_2024",
        "v2/GetCustomerAccountBalance2",
        "a-long-slug-of-an-article-about-django",
    ],
)
def test_the_rest_of_a_path_stays_readable(path):
    assert mask(url := f"https://example.com/{path}") == url
