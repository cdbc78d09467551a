import itertools
from fnmatch import fnmatchcase

import pytest
from django.apps import apps
from django.contrib.auth.models import User
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.views.debug import SafeExceptionReporterFilter
from hypothesis import given, settings
from hypothesis import strategies as st

from streams_app import Stream, conf
from streams_app.core.declarations import StreamOptions, patterns_overlap
from streams_app.models import DeadLetter
from streams_app.tracking import hooks
from streams_app.tracking.tracker import Tracker
from tests.probe.models import Item


def found(**options):
    messages = run_checks(tags=["streams"], **options)
    return {
        m.id.removeprefix("streams_app."): f"{m.msg} {m.hint}"
        for m in messages
        if "W002" not in m.id
    }


def test_the_example_passes(example_declarations):
    assert found() == {}


@pytest.mark.once
def test_migrations_are_complete_and_data_can_be_dumped_and_loaded(world):
    call_command("makemigrations", "--check", "--dry-run")
    stream = world.declare(max_attempts=1)
    stream.publish("t", {"fails": 1})
    stream.publish("t", {})
    world.burst()
    dump = world.command("dumpdata", "streams_app")
    (world.folder / "dump.json").write_text(world.command("dumpdata", "streams_app", "--all"))
    before = DeadLetter.objects.values().get()
    for model in apps.get_app_config("streams_app").get_models():
        model._base_manager.all().delete()
    world.command("loaddata", world.folder / "dump.json")
    assert world.command("dumpdata", "streams_app") == dump
    assert DeadLetter.objects.values().get() == before


@pytest.mark.parametrize(
    ("streams", "message"),
    [
        ({"REDIS_ULR": ""}, "Did you mean 'REDIS_URL'"),
        ({"claim_after": 5}, "Did you mean 'CLAIM_AFTER'"),
        ({"CLAIM_AFTER": "soon"}, "a number of seconds"),
        ({"CLUSTER": "maybe"}, "True or False"),
        ({"CLUSTER": True, "REDIS_OPTIONS": {"pasword": "x"}}, "pasword"),
        ({"CLAIM_AFTER": 0}, "at least 0.5"),
        ({"REDIS_URL": "redis://host:port"}, "no valid host and port"),
        ({"REDIS_URL": "redis://host/cache"}, "database number"),
        ({"REDIS_URL": "redis://host?sockt_timeout=1"}, "sockt_timeout"),
        ({"REDIS_URL": "redis://host/1", "CLUSTER": True}, "only database 0"),
        ({"SENTINELS": ["host:26379"]}, "SENTINEL_SERVICE"),
        ({"SENTINELS": ["h:1"], "SENTINEL_SERVICE": "s", "REDIS_URL": "unix:///a"}, "unix://"),
        ({"CLUSTER": True, "REDIS_URL": "unix:///a"}, "unix://"),
        ({"MASK_FIELDS": "password"}, "must be a list"),
        ([], "must be a dict"),
    ],
)
def test_bad_settings(settings, streams, message):
    settings.STREAMS = streams
    assert message in found()["E001"]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("CLAIM_AFTER", " 30 ", 30),
        ("KEEP_OUTBOX", "1d 12h", 129_600),
        ("KEEP_BUSINESS_IDS", "", None),
        ("CLUSTER", "True", True),
        ("CLUSTER", "0", False),
        ("REDIS_URL", "valkey://host/0", "redis://host/0"),
        ("REDIS_URL", "valkeys://host/0", "rediss://host/0"),
    ],
)
def test_settings_as_the_environment_holds_them(settings, name, text, value):
    settings.STREAMS = {name: text}
    assert getattr(conf.get_settings(), name.lower()) == value
    assert "E001" not in found()


def test_the_url_stays_out_of_error_reports(settings):
    settings.STREAMS = {"REDIS_URL": "redis://:hunter2@host"}
    conf.hide_url_from_error_reports()
    assert "hunter2" not in repr(SafeExceptionReporterFilter().get_safe_settings())
    assert "hunter2" not in repr(conf.get_settings())


def test_bad_declarations():
    stream = Stream("s", partitions=2)
    stream.handler("order.*", group="shipping")(print)
    stream.handler("*.paid", group="shipping")(repr)
    stream.group("shiping", using="othr")
    Stream("s:1", key_field="k").handler("t", group="g")(print)
    messages = found()
    assert messages.keys() == {"E002", "E003", "E004", "E005", "W001"}
    assert "Did you mean 'shipping'" in messages["E004"]
    assert "Did you mean 'other'" in messages["E005"]


@pytest.mark.parametrize(
    "declare",
    [
        lambda: Stream("two words"),
        lambda: Stream("s", partitions=0),
        lambda: (Stream("s"), Stream("s", partitions=2)),
        lambda: Stream("s").handler(group="g"),
        lambda: Stream("s").handler("t", group="g", backoff=5),
        lambda: Stream("s").handler("t", group="g", batch=10**6),
        lambda: Stream("s").handler("t", group="g")(lambda event: (yield)),
        lambda: Stream("s").group("g", ordered=False, strict=True),
        lambda: Stream("s").track(Item, fields="code"),
        lambda: Stream("tracked").track(Item, fields=["code"]),
    ],
)
def test_declarations_that_are_refused_at_once(declare):
    with pytest.raises(ImproperlyConfigured):
        declare()


def check_trackers(monkeypatch, *options):
    usual = {"model": Item, "field_names": ("code",), "key_name": "pk", "transitions": {}}
    trackers = [Tracker(StreamOptions(name="s"), bulk=True, **usual | own) for own in options]
    monkeypatch.setattr(hooks, "declared", trackers)
    return found()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field_names": ("staus",)}, "Did you mean 'status'"),
        ({"transitions": {"t": {"stock": 1}}}, "not in fields"),
        ({"no_previous": ("cod",)}, "Did you mean 'code'"),
        ({"key_name": "owner__nme"}, "Did you mean 'name'"),
        ({"key_name": "code__name"}, "no foreign key"),
        ({"key_name": "owner__items"}, "not stored"),
    ],
)
def test_bad_trackers(monkeypatch, options, message):
    assert message in check_trackers(monkeypatch, options)["E006"]


def test_two_models_with_one_name_need_another(monkeypatch):
    user = {"model": User, "field_names": ("email",)}
    assert check_trackers(monkeypatch, {}, user) == {}
    assert 'name="auth_user"' in check_trackers(monkeypatch, {}, user | {"name": "item"})["E007"]


def test_deploy_checks_work_where_config_is_forbidden(world, own_redis):
    own_redis.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    own_redis.call("ACL", "SETUSER", "default", "-config")
    assert found(include_deployment_checks=True).keys() == {"W004", "W005"}
    own_redis.call("ACL", "SETUSER", "default", "-info")
    assert found(include_deployment_checks=True).keys() == {"W003"}


def test_deploy_checks_ask_every_primary(world):
    last = world.topology.primaries()[-1]
    assert "W004" not in found(include_deployment_checks=True)
    last.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lfu")
    messages = found(include_deployment_checks=True)
    last.call("CONFIG", "SET", "maxmemory-policy", "noeviction")
    assert "allkeys-lfu" in messages["W004"]


GLOBS = st.text("ab*?", min_size=1, max_size=4)
WORDS = ["".join(word) for size in range(8) for word in itertools.product("ab", repeat=size)]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(GLOBS, GLOBS)
def test_overlap_agrees_with_brute_force(first, second):
    shared = any(fnmatchcase(word, first) and fnmatchcase(word, second) for word in WORDS)
    assert patterns_overlap(first, second) == shared
