"""A handler runs as a request would, in a project as people really set them up."""

import asyncio
import gc
import logging
import os
import signal
import threading
from contextvars import ContextVar
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core import mail
from django.core.cache import caches
from django.db import close_old_connections, connection, transaction
from django.db.backends.signals import connection_created
from django.test.utils import _TestState
from django.utils import timezone, translation

from streams_app import Reject, Stream, signals, testing
from streams_app.models import DeadLetter, OutboxEvent, ProcessedEvent
from tests.probe.models import Effect
from tests.world import on_postgres, publish_numbers
from tools.processes import HOST, free_port, wait_for

needs_psycopg3 = pytest.mark.skipif("TEST_PSYCOPG2" in os.environ, reason="needs psycopg 3")


@pytest.fixture(params=["worker", "drain"])
def handle_all(request, world):
    return world.burst if request.param == "worker" else testing.drain


@pytest.mark.parametrize("kind", ["sync", "async", "not atomic"])
def test_nothing_that_one_event_sets_reaches_the_next(handle_all, kind):
    stream, customer, seen = Stream("s"), ContextVar("customer", default="none"), []

    def look_then_set(event, error=None):
        zone = timezone.get_current_timezone_name()
        seen.append((translation.get_language(), zone, customer.get()))
        translation.activate("de")
        timezone.activate("Asia/Tokyo")
        customer.set("first")
        if event.data["n"] == 1 and error is None:
            raise Reject("no")

    async def in_a_task(event):
        look_then_set(event)

    function = in_a_task if kind == "async" else look_then_set
    stream.handler("t", group="g", atomic=kind != "not atomic", on_dead=look_then_set)(function)
    publish_numbers(stream, range(3))
    handle_all()
    assert seen == [("en-us", "UTC", "none")] * 4
    assert (translation.get_language(), customer.get()) == ("en-us", "none")


def test_a_commit_hook_sees_its_handlers_context_and_cache_clients_are_kept(world):
    stream, languages, clients = Stream("s"), [], []

    @stream.handler("t", group="g")
    def handle(event):
        translation.activate("de")
        transaction.on_commit(lambda: languages.append(translation.get_language()))
        clients.append(caches["default"])

    publish_numbers(stream, range(2))
    world.burst()
    assert languages == ["de", "de"]
    assert clients[0] is clients[1]


@pytest.fixture
def api():
    class KeepAlive(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer((HOST, 0), KeepAlive) as server:
        server.block_on_close = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{HOST}:{server.server_port}/"
        server.shutdown()


def test_one_async_client_serves_every_event_of_every_group(handle_all, api):
    stream, client = Stream("s"), httpx.AsyncClient(trust_env=False, timeout=60)

    async def call(event):
        await client.get(api)

    stream.handler("t", group="async", max_attempts=1)(call)
    stream.handler("t", group="sync", max_attempts=1)(lambda event: async_to_sync(call)(event))
    for start in (0, 3):
        publish_numbers(stream, range(start, start + 3))
        handle_all()
    assert (ProcessedEvent.objects.count(), DeadLetter.objects.count()) == (12, 0)


def test_async_handlers_side_by_side_each_keep_their_own_transaction(world):
    stream = Stream("s")

    @stream.handler("t", group="g", max_attempts=1)
    async def handle(event):
        write = Effect.objects.acreate(group="g", n=event.data["n"])
        await asyncio.gather(write, asyncio.sleep(0.002))
        if event.data["n"] % 2:
            raise ValueError

    publish_numbers(stream, range(40), keys=40)
    world.burst("--threads", 4)
    assert sorted(world.effects()) == list(range(0, 40, 2))


@pytest.mark.parametrize("atomic", [True, False])
def test_a_handler_may_call_close_old_connections(handle_all, world, atomic):
    @Stream("s").handler("t", group="g", max_attempts=1, atomic=atomic)
    async def as_channels_does(event):
        await sync_to_async(close_old_connections)()
        await Effect.objects.acreate(group="g", n=event.data["n"])
        await sync_to_async(close_old_connections)()

    publish_numbers(Stream("s"), range(3))
    handle_all()
    assert (world.effects(), ProcessedEvent.objects.count()) == ([0, 1, 2], 3)


def test_a_handler_that_leaves_autocommit_off_has_not_committed(world):
    stream = world.declare(types=["t"])
    leave_it_off = lambda event: transaction.set_autocommit(False)  # noqa: E731
    stream.handler("bad", group="g", atomic=False, max_attempts=1)(leave_it_off)
    stream.publish("bad", {})
    publish_numbers(stream, [0])
    world.burst()
    assert (world.effects(), "autocommit off" in DeadLetter.objects.get().error) == ([0], True)


@on_postgres
@pytest.mark.parametrize("through_cursor", [False, True])
@pytest.mark.parametrize("handler", [{}, {"batch": 10}, {"atomic": False}])
def test_the_sessions_settings_are_the_users(world, settings, handler, through_cursor):
    settings.DEBUG = through_cursor
    stream, seen = Stream("s"), set()

    def set_limits(connection, **kwargs):
        connection.cursor().execute("SET lock_timeout = '7s'")
        connection.cursor().execute("SET idle_in_transaction_session_timeout = '1min'")

    def look(*arguments):
        with connection.cursor() as cursor:
            for name in ("lock_timeout", "idle_in_transaction_session_timeout"):
                cursor.execute(f"SHOW {name}")
                seen.add((name, *cursor.fetchone()))

    stream.handler("t", group="g", **handler)(look)
    stream.handler("bad", group="g", max_attempts=1, on_dead=look)(lambda event: 1 / 0)
    publish_numbers(stream, range(3))
    stream.publish("bad", {})
    world.relay()
    connection_created.connect(set_limits)
    world.burst()
    connection_created.disconnect(set_limits)
    assert seen == {("lock_timeout", "7s"), ("idle_in_transaction_session_timeout", "1min")}


def test_a_burst_leaves_its_process_as_it_found_it(world):
    def state():
        logger = logging.getLogger("streams_app")
        return {
            "collector": (gc.get_threshold(), gc.get_freeze_count(), gc.isenabled()),
            "signals": [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)],
            "log": (logger.level, list(logger.handlers)),
            "connection": connection.connection,
            "receivers": len(signals.event_processed.receivers),
        }

    stream, port = world.declare(), free_port()
    publish_numbers(stream, [0])
    before, threads = state(), set(threading.enumerate())
    for _ in range(2):
        world.burst("--listen", port)
    assert (state(), world.effects()) == (before, [0])
    wait_for(lambda: set(threading.enumerate()) <= threads)


def test_our_state_is_never_read_from_a_replica(world, settings):
    settings.DATABASE_ROUTERS = ["tests.probe.replica.ReadFromOther"]
    stream = world.declare(stream={"keep": 1})
    publish_numbers(stream, range(10), keys=2, fails=1)
    world.relay()
    world.strand()
    world.redis().xtrim("s", maxlen=5, approximate=False)
    world.configure(CLAIM_AFTER=0.5)
    world.burst()
    world.assert_in_order(10)
    assert "Nothing is urgent" in world.command("stream_status", "--check")


def test_the_locmem_mail_backend_is_not_taken_for_a_test_run(world, monkeypatch, caplog):
    world.configure(WAKE_IN_TESTS=False)
    Stream("s").publish("t", {})
    assert "No relay is listening" not in caplog.text
    with monkeypatch.context() as outside_tests:
        outside_tests.delattr(_TestState, "saved_data")
        assert hasattr(mail, "outbox")
        Stream("s").publish("t", {})
    assert "No relay is listening" in caplog.text


@on_postgres
@needs_psycopg3
def test_publish_works_in_pipeline_mode(world):
    stream = world.declare()
    with transaction.atomic(), connection.connection.pipeline():
        publish_numbers(stream, range(2))
        stream.publish("t", {"n": 2}, business_id="later", delay=3600)
    world.burst()
    assert (world.effects(), OutboxEvent.objects.count()) == ([0, 1], 3)


COUNT_AROUND_A_PUBLISH = """
from streams_app import Stream
from streams_app.models import OutboxEvent
counts = []
for _ in range(2):
    counts.append(OutboxEvent.objects.count())
    Stream("s").publish("t", {"n": counts[-1], "fails": 1}, key="k")
print("counted", counts)
"""


@pytest.mark.once
@pytest.mark.parametrize("cache", ["cachalot", "cacheops"])
@pytest.mark.slow
def test_an_orm_cache_never_holds_our_tables(world, own_redis, cache):
    world.declare()
    cached = {
        "EXTRA_APPS": [cache],
        "CACHEOPS_REDIS": f"redis://{HOST}:{own_redis.port}/1",
        "CACHEOPS": {"*.*": {"ops": "all", "timeout": 3600}},
    }
    assert world.spawn("shell", "-c", COUNT_AROUND_A_PUBLISH, **cached).wait() == 0
    assert "counted [0, 1]" in world.processes[0].log
    assert (world.worker("--burst", **cached).wait(), world.effects()) == (0, [0, 1])
