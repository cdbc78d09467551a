"""Real processes, really killed."""

import os
import signal
import socket
import threading
from unittest import mock

import pytest
from django.db import connection, connections

from streams_app.models import DeadLetter, Lease, StoredEvent
from streams_app.observability.metrics import StatusCollector
from streams_app.runtime.signals import StopRequest
from tests.world import get, on_postgres, publish_numbers, several_writers
from tools.processes import free_port, wait_for


@pytest.mark.slow
def test_four_workers_racing_on_one_business_id_apply_it_once(world):
    stream, latch = world.declare(), world.latch()
    workers = [world.worker() for _ in range(4)]
    for worker in workers:
        worker.logged("Relay and housekeeping started")
    same = {"type": "t", "data": {"n": 0, **latch.data}, "business_id": "x"}
    stream.publish_many({**same, "key": key} for key in range(12))
    latch.entered()
    if connection.vendor != "sqlite":
        wait_for(lambda: sum("same business ID" in worker.log for worker in workers) >= 2)
    latch.open()
    wait_for(lambda: sum(worker.log.count("was already applied") for worker in workers) >= 11)
    assert (world.effects(), latch.calls, DeadLetter.objects.count()) == ([0], 1, 0)
    assert len(set(Lease.objects.filter(name__startswith="worker:").values_list("name"))) == 4


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.sampled(2)
def test_a_signal_finishes_the_running_handler_and_releases_the_rest(world, number):
    stream, latch = world.declare(), world.latch()
    publish_numbers(stream, range(30))
    publish_numbers(stream, [30], **latch.data)
    publish_numbers(stream, range(31, 60))
    world.relay()
    worker = world.worker()
    latch.entered()
    worker.signal(number)
    worker.logged("Stopping")
    latch.open()
    assert (worker.wait(), world.effects()) == (0, list(range(31)))
    assert {(p["consumer"], p["times_delivered"]) for p in world.pending()} <= {(b"(released)", 0)}
    world.burst("--name", "another")
    assert world.effects() == list(range(60))


def test_a_second_signal_stops_at_once(world):
    latch = world.latch()
    world.declare().publish("t", latch.data)
    worker = world.worker()
    latch.entered()
    worker.signal(signal.SIGTERM)
    worker.logged("Stopping")
    assert (worker.stop(), world.effects()) == (128 + signal.SIGTERM, [])


@pytest.mark.once
def test_on_heroku_a_repeated_sigterm_is_the_same_request():
    request = StopRequest()
    request.before_exit = pytest.fail
    with mock.patch.dict(os.environ, DYNO="worker.1"), mock.patch("os._exit"):
        for _ in range(2):
            request.on_signal(signal.SIGTERM, None)
    assert request.received


@several_writers
def test_a_slow_group_delays_neither_another_nor_the_relay(world):
    world.declare(group="quick")
    stream, latch = world.declare(), world.latch()
    publish_numbers(stream, [0], only="g", **latch.data)
    world.background()
    latch.entered()
    publish_numbers(stream, range(1, 20))
    world.wait_for_effects(20, "quick")
    assert world.effects() == []


@pytest.mark.slow
def test_names_are_stable_and_never_shared(world):
    world.configure(CLAIM_AFTER=5)
    world.declare()
    host = socket.gethostname()
    first = world.worker().logged(f"Worker {host}-1 ")
    world.worker().logged(f"Worker {host}-2 ")
    clash = world.worker("--name", f"{host}-2")
    assert clash.wait() == 1
    assert "already named" in clash.log
    first.kill()
    world.worker().logged(f"Worker {host}-1 ")


def test_a_restart_of_redis_is_ridden_out_quietly(world, own_redis):
    stream = world.declare()
    worker = world.worker()
    publish_numbers(stream, [0])
    world.wait_for_effects(1)
    own_redis.stop()
    publish_numbers(stream, range(1, 5))
    worker.logged("Redis is unreachable")
    own_redis.start()
    world.wait_for_effects(5)
    assert (worker.stop(), world.effects()) == (0, list(range(5)))
    assert worker.log.count("unreachable") <= 6
    assert "Traceback" not in worker.log


@on_postgres
@pytest.mark.slow
def test_a_restart_of_the_database_uses_no_attempt(world, database_server):
    stream, latch = world.declare(max_attempts=1), world.latch()
    publish_numbers(stream, [0], **latch.data)
    publish_numbers(stream, range(1, 5))
    worker = world.worker()
    latch.entered()
    connections.close_all()
    database_server.stop()
    latch.open()
    worker.logged("is waiting")
    database_server.start()
    world.wait_for_effects(5)
    assert (world.effects(), set(world.effects(column="attempt"))) == (list(range(5)), {1})
    assert (worker.stop(), "Traceback" in worker.log) == (0, False)


@on_postgres
def test_an_outage_during_a_retry_gives_the_attempt_back(world):
    stream, latch = world.declare(max_attempts=2, backoff=[3600]), world.latch()
    latch.open()
    publish_numbers(stream, [0], fails=1, **latch.data)
    world.burst()
    latch.path.unlink()
    StoredEvent.objects.update(due_at=0)
    world.background()
    latch.entered(2)
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
            "WHERE query LIKE '%probe_effect%' AND state = 'idle in transaction'"
        )
    latch.open()
    world.wait_for_effects(1)
    assert (world.effects(column="attempt"), latch.calls) == ([2], 3)


@pytest.mark.once
@pytest.mark.parametrize(
    ("arguments", "streams", "remedy"),
    [
        (["--stream", "ordrs"], {}, "Did you mean 'orders'?"),
        (["--group", "nope"], {}, "Choose from: g"),
        ([], {"REDIS_URL": "localhost:6379"}, "must start with redis://"),
        ([], {"REDIS_URL": "redis://:hun/ter2@localhost"}, "percent-encode"),
        (["--burst"], {"REDIS_URL": "unix:///nowhere?password=hunter2"}, "`redis-server`"),
        (["--threads", "0"], {}, "not a whole number from 1"),
        (["--connections", "2"], {}, "not a whole number from 3"),
        (["--max-memory", "lots"], {}, "not a size such as 512"),
        (["--max-memory", "5"], {}, "Raise --max-memory"),
        (["--burst", "--processes", "2"], {}, "--processes needs worker processes"),
    ],
)
@pytest.mark.sampled(2)
@pytest.mark.slow
def test_bad_input_gets_a_remedy(world, arguments, streams, remedy):
    world.declare("orders")
    worker = world.worker(*arguments, STREAMS=streams or world.settings.STREAMS)
    assert worker.wait() != 0
    assert remedy in worker.log
    assert not any(text in worker.log for text in ("Traceback", "hun", "ter2"))


@pytest.mark.once
def test_a_missing_migration_gets_a_remedy(world):
    world.declare()
    empty = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(world.folder / "empty")}
    worker = world.worker(DATABASES={"default": empty})
    assert worker.wait() == 1
    assert "Run `manage.py migrate`" in worker.log


@pytest.mark.once
def test_liveness_probe_and_metrics(world):
    stream, port = world.declare(max_attempts=1), free_port()
    worker = world.worker("--listen", port)
    publish_numbers(stream, range(3))
    stream.publish("t", {"fails": 1}, key="k0")
    worker.logged("dead s/g")

    assert get(port, "/healthz") == "ok\n"
    lines = get(port, "/metrics").splitlines()
    assert 'streams_events_total{group="g",outcome="processed",stream="s"} 3.0' in lines
    assert 'streams_dead_letters{group="g",stream="s"} 1.0' in lines
    assert 'streams_held_keys{group="g",stream="s"} 1.0' in lines
    assert 'streams_breakers_open{group="g",stream="s"} 0.0' in lines
    assert 'streams_relay_up{database="default"} 1.0' in lines


@pytest.mark.once
def test_the_metric_for_autoscaling_counts_what_could_run_wherever_it_waits(world):
    def ready():
        (family,) = (one for one in StatusCollector().collect() if one.name == "streams_ready")
        return family.samples[0].value

    stream = world.declare(backoff=[3600])
    publish_numbers(stream, range(2), keys=2, fails=1)
    world.burst()
    assert ready() == 0
    StoredEvent.objects.update(due_at=0)
    publish_numbers(stream, range(10))
    world.relay()
    world.strand(3)
    publish_numbers(stream, range(100))
    assert ready() == 112
    world.command("stream_group", "pause", "s", "g")
    assert ready() == 0


@pytest.mark.once
@pytest.mark.slow
def test_reload_restarts_when_code_changes(world):
    stream = world.declare()
    worker = world.worker("--reload", environment=world.at_import("")).logged("serves s/g")
    wait_for(lambda: world.at_import("a syntax error") and "SyntaxError" in worker.log)
    world.at_import("print('the new code', flush=True)")
    publish_numbers(stream, [0])
    world.wait_for_effects(1)
    assert (worker.stop(), "the new code" in worker.log) == (0, True)


@several_writers
def test_a_slow_on_dead_does_not_starve_the_heartbeat(world):
    world.configure(CLAIM_AFTER=1)
    entered, finish, stream = threading.Event(), threading.Event(), world.declare(group=None)
    options = {
        "max_attempts": 2,
        "backoff": [0],
        "on_dead": lambda *_: entered.set() or finish.wait(60),
    }
    stream.handler("t", group="g", **options)(lambda event: 1 / 0)
    stream.publish("t", {})
    world.background(name="w")
    entered.wait(60)
    seen = set()
    try:
        wait_for(lambda: seen.add(Lease.objects.get(name="worker:w").expires_at) or len(seen) > 5)
    finally:
        finish.set()
    assert wait_for(DeadLetter.objects.first).attempts == 2
