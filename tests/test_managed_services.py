"""What managed services and proxies do, imitated on local servers."""

import os
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from django.core.management import CommandError
from django.db import connection, connections

from streams_app.broker import Broker, GroupReader, StreamKey
from streams_app.broker.notifier import Notifier
from streams_app.broker.streams import Anchor
from streams_app.core.declarations import registry
from streams_app.core.entries import to_position
from streams_app.db import identity
from streams_app.db.pool import new_connection
from streams_app.errors import BrokerFull
from streams_app.runtime import preflight, stalls
from tests.world import on_mysql, on_postgres, publish_numbers, several_writers
from tools.database_servers import PostgreSQL
from tools.processes import HOST, program, wait_for
from tools.proxy import Proxy
from tools.redis_servers import RedisCluster


class Gateway:
    """Stands before a Redis. `answer(command)` gives a reply of its own, or None."""

    def __init__(self, world, server, answer):
        self.target, self.answer = server.port, answer
        self.listener = socket.create_server((HOST, 0))
        world.configure(REDIS_URL=f"redis://{HOST}:{self.listener.getsockname()[1]}")
        self._in_thread(self._accept)

    def _in_thread(self, function, *arguments):
        def run():
            with suppress(OSError):
                function(*arguments)

        threading.Thread(target=run, daemon=True).start()

    def _accept(self):
        while near := self.listener.accept()[0]:
            self._in_thread(self._ask, near, far := socket.create_connection((HOST, self.target)))
            self._in_thread(self._reply, near, far)

    def _ask(self, near, far):
        with near, far, near.makefile("rb") as lines:
            while raw := lines.readline():
                command = []
                for _ in range(int(raw[1:])):
                    command.append(lines.read(int((size := lines.readline())[1:]) + 2)[:-2])
                    raw += size + command[-1] + b"\r\n"
                near.sendall(own) if (own := self.answer(command)) else far.sendall(raw)

    def _reply(self, near, far):
        while data := far.recv(65536):
            near.sendall(data)


def deploy_check(world, *options):
    with pytest.raises(CommandError) as failure:
        world.command("check", "--deploy", *options)
    return str(failure.value)


# Redis


@pytest.mark.once
def test_a_redis_that_refuses_time_in_scripts(world, own_redis):
    own_redis.call("ACL", "SETUSER", "default", "-time")
    publish_numbers(stream := world.declare(), range(3))
    world.burst()
    publish_numbers(stream, range(3, 6))
    world.burst()
    world.assert_in_order(6)


@pytest.mark.once
@pytest.mark.slow
def test_no_command_has_thousands_of_arguments(world, own_redis):
    counts = []
    Gateway(world, own_redis, lambda command: counts.append(len(command)))
    publish_numbers(world.declare(), range(4100))
    world.relay()
    ids, events = world.strand(4100, "w"), [entry["id"] for entry in world.entries()]
    with Broker() as broker:
        key, positions = StreamKey(broker, "s", -1), map(to_position, ids)
        assert key.present([*map(Anchor, positions, events), Anchor(1, "")]) == [True] * 4100 + [
            False
        ]
        assert GroupReader(broker, registry.streams["s"], "g", "w").release(-1, ids) == 4100
    assert 0 < max(counts) < 200


@pytest.mark.once
@pytest.mark.parametrize(
    "words",
    [
        "OOM command not allowed under OOM prevention.",
        "ERR Error running script: -OOM command not allowed under OOM prevention.",
        "ERR DB capacity quota exceeded",
    ],
)
def test_each_services_words_for_a_full_server(world, own_redis, words):
    refusal = f"-{words}\r\n".encode()
    Gateway(world, own_redis, lambda command: command[0] == b"XADD" and refusal)
    with Broker() as broker, pytest.raises(BrokerFull):
        broker.call("s", "XADD", "s", "*", "a", "b")


@pytest.mark.once
@pytest.mark.slow
def test_a_limit_on_the_size_of_a_request_makes_batches_smaller(world, own_redis):
    refusal = b"-ERR max request size exceeded. Limit: 20000 bytes\r\n"
    Gateway(world, own_redis, lambda command: sum(map(len, command)) > 20_000 and refusal)
    publish_numbers(world.declare(), range(300))
    world.burst()
    world.assert_in_order(300)


@pytest.mark.once
def test_redis_6_0_is_named(world, own_redis):
    world.declare()
    Gateway(world, own_redis, lambda command: command == [b"INFO"] and b"+redis_version:6.0.14\r\n")
    with pytest.raises(CommandError, match=r"version 6\.0, which lacks"):
        world.burst()
    assert "version 6.0" in deploy_check(world, "--tag", "streams")


@pytest.mark.once
def test_a_cluster_without_its_setting_is_named(world):
    world.declare(stream={"partitions": 8})
    with RedisCluster() as cluster:
        world.use(cluster)
        world.configure(CLUSTER=False)
        with pytest.raises(CommandError, match=r"Set STREAMS\['CLUSTER'\] to True"):
            world.command("stream_relay")
        assert "is a Cluster" in deploy_check(world, "--tag", "streams")


# Databases


@pytest.fixture
def proxy(world, monkeypatch):
    """The test's own connection stays direct."""
    connection.ensure_connection()
    with Proxy(connection.settings_dict["PORT"]) as proxy:
        monkeypatch.setitem(connections.settings["default"], "PORT", proxy.port)
        yield proxy
        world.stop_all()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(stalls, "STUCK_AFTER", 3)
    monkeypatch.setattr(stalls, "_LOOKS", 12)


@pytest.fixture
def silent_at_start(proxy, impatient, monkeypatch):
    def silence_once(groups):
        monkeypatch.setattr(preflight, "require_migrated", require_migrated)
        require_migrated(groups)
        proxy.silence()

    require_migrated = preflight.require_migrated
    monkeypatch.setattr(preflight, "require_migrated", silence_once)


@several_writers
@pytest.mark.slow
def test_a_start_with_no_supervisor_gets_past_a_silent_connection(world, silent_at_start, caplog):
    publish_numbers(world.declare(), range(3))
    world.background()
    world.wait_for_effects(3)
    assert "has been stuck" in caplog.text


@several_writers
@pytest.mark.slow
@pytest.mark.parametrize("command", ["stream_relay", "stream_consume"])
def test_a_burst_whose_connection_is_silent_at_its_start_ends(world, silent_at_start, command):
    world.declare()
    with pytest.raises(CommandError, match="The database is unreachable"):
        world.command(command, "--burst")


@several_writers
@pytest.mark.slow
def test_connections_that_go_silent_are_opened_again(world, proxy, impatient, caplog):
    stream, latch = world.declare(max_attempts=1), world.latch()
    publish_numbers(stream, [0], **latch.data)
    world.background()
    latch.entered()
    proxy.silence()
    latch.open()  # Its commit now waits too.
    publish_numbers(stream, range(1, 5))
    world.wait_for_effects(5)
    assert (world.effects(), "has been stuck" in caplog.text) == (list(range(5)), True)


@several_writers
@pytest.mark.skipif(not hasattr(socket, "TCP_KEEPIDLE"), reason="needs Linux's socket options")
def test_a_workers_connections_have_keep_alives_unless_the_user_has_set_them(world, monkeypatch):
    def idle_seconds():
        (own := new_connection("default")).ensure_connection()
        assert own.settings_dict["OPTIONS"]["connect_timeout"] == 10
        with socket.socket(fileno=os.dup(own.connection.fileno())) as link:
            seconds = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)
        own.close()
        return seconds

    assert idle_seconds() == 15
    if connection.vendor == "postgresql":
        monkeypatch.setitem(connections.settings["default"]["OPTIONS"], "keepalives_idle", 77)
        assert idle_seconds() == 77


@on_postgres
@pytest.mark.skipif("TEST_PSYCOPG2" in os.environ, reason="It finds psycopg 3 installed too")
@pytest.mark.slow
def test_a_backend_that_lends_a_session_twice(world):
    pooled = {**connection.settings_dict, "ENGINE": "dj_db_conn_pool.backends.postgresql"}
    publish_numbers(stream := world.declare(), range(30), keys=3)
    code = """
from streams_app.db.pool import ConnectionPool
close_idle = ConnectionPool.close_idle
ConnectionPool.close_idle = lambda pool, after=0: close_idle(pool, 0) or print("closed", flush=True)
"""
    worker = world.worker(DATABASES={"default": pooled}, environment=world.at_import(code))
    for start in (30, 60):
        world.wait_for_effects(start)
        seen = worker.log.count("closed")
        wait_for(lambda seen=seen: worker.log.count("closed") > seen + 3)
        publish_numbers(stream, range(start, start + 30), keys=3)
    world.wait_for_effects(90)
    assert "is waiting" not in worker.log


@on_postgres
@pytest.mark.slow
def test_a_server_that_is_serializable_throughout_causes_no_warning(world, caplog, monkeypatch):
    option = "-c default_transaction_isolation=serializable"
    monkeypatch.setitem(connections.settings["default"]["OPTIONS"], "options", option)
    world.configure(CLAIM_AFTER=2)
    stream = world.declare(options={"concurrency": 4})
    world.background(), world.background()
    for start in range(0, 200, 20):
        publish_numbers(stream, range(start, start + 20), keys=7, fails=start % 40 == 0)
    world.wait_for_effects(200)
    world.assert_in_order(200)
    assert "is waiting" not in caplog.text


@on_postgres
def test_a_pool_with_another_name_wakes_the_relay(world, caplog, monkeypatch):
    stream = world.declare()
    world.background()
    notifier = Notifier(connection.settings_dict["NAME"]).key
    notices = wait_for(lambda: world.redis(notifier).xlen(notifier))
    # The open session stands for that of a pool, which leads to the same database.
    own = {**connection.settings_dict, "NAME": "web_pool"}
    monkeypatch.setattr(connections["default"], "settings_dict", own)
    publish_numbers(stream, [0])
    assert (world.redis(notifier).xlen(notifier), "No relay" in caplog.text) == (notices + 1, False)


@on_mysql
def test_mysqls_server_is_the_same_after_many_short_uuids(world):
    before = identity.server_of("default")
    connection.cursor().execute("SELECT BENCHMARK(17000000, UUID_SHORT())")
    assert identity.server_of("default") == before


@on_mysql
@pytest.mark.slow
def test_mysqls_server_is_another_after_a_restart(world, database_server):
    before = identity.server_of("default")
    connections.close_all()
    database_server.stop()
    database_server.start()
    assert identity.server_of("default") != before


# Other servers of PostgreSQL


def finishes(world, database, *command):
    process = world.spawn(*command, DATABASES={"default": database})
    return process.wait() == 0 or process.log


@pytest.fixture
def production(world):
    """A server whose database has served the group."""
    world.declare()
    with PostgreSQL() as server:
        server.database = server.create("shop")
        assert finishes(world, server.database, "migrate", "--run-syncdb") is True
        assert finishes(world, server.database, "stream_consume", "--burst") is True
        yield server


@on_postgres
@pytest.mark.once
@pytest.mark.slow
def test_a_dump_is_refused_at_the_same_address(world, production):
    dump = production.dump("shop")
    production.stop()
    with PostgreSQL() as staging:
        staging.stop()
        staging.port = production.port
        staging.start()
        staging.create("shop")
        load = [program("psql"), "-qh", HOST, "-p", str(staging.port), "-U", "postgres", "shop"]
        subprocess.run(load, input=dump, check=True, capture_output=True)
        refusal = finishes(world, production.database, "stream_consume", "--burst")
    assert "belongs to another database" in refusal
    production.start()
    assert finishes(world, production.database, "stream_consume", "--burst") is True


@on_postgres
@pytest.mark.once
@pytest.mark.slow
def test_pg_upgrade_to_another_address_goes_on(world, production):
    production.process.terminate()
    production.process.wait()
    programs = Path(program("initdb")).resolve().parent
    with PostgreSQL() as new:
        new.process.terminate()
        new.process.wait()
        old = ("-b", programs, "-d", production.folder / "data")
        new.run(programs / "pg_upgrade", "-U", "postgres", *old, "-B", programs, "-D", "data")
        new.start()
        moved = production.database | {"PORT": new.port}
        assert finishes(world, moved, "stream_consume", "--burst") is True


@on_postgres
@pytest.mark.once
@pytest.mark.slow
def test_a_session_that_reads_from_a_replica_is_named(world, production):
    with production.back_up(replica=True) as replica:
        database = production.database | {"PORT": replica.port}
        for command in (["stream_consume", "--burst"], ["check", "--deploy", "--database=default"]):
            assert "load_balance_mode = off" in finishes(world, database, *command)
