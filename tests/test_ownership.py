"""Two databases on one Redis."""

import re
import shutil

import pytest
from django.core.management import CommandError
from django.db import connections

from tests.world import on_postgres, publish_numbers
from tools.database_servers import PostgreSQL
from tools.processes import wait_for

REFUSAL = r"another database.*KEY_PREFIX.*stream_group adopt s g"


def sqlite(path):
    return {"DATABASES": {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": str(path)}}}


def run(world, *command, **settings):
    process = world.spawn(*command, **settings)
    return process.wait(), process.log


@pytest.mark.parametrize("command", ["stream_consume", "stream_relay"])
def test_another_database_runs_nothing(world, command):
    stream = world.declare()
    world.burst()
    publish_numbers(stream, range(5))
    world.relay()
    staging = {"DATABASES": {"default": connections.settings["other"]}}
    code, log = run(world, command, **staging)
    assert code == 1 and re.search(REFUSAL, log)
    assert "Workers refuse" in run(world, "stream_status", **staging)[1]
    world.burst()
    assert (world.effects(), world.effects(using="other")) == (list(range(5)), [])


@pytest.mark.slow
def test_adopting_a_group_back_recovers_what_the_other_database_took(world):
    stream = world.declare()
    publish_numbers(stream, range(3))
    world.burst()
    staging = {"DATABASES": {"default": connections.settings["other"]}}
    assert run(world, "stream_group", "adopt", "s/g", **staging)[0] == 0
    publish_numbers(stream, range(3, 6))
    with pytest.raises(CommandError, match=REFUSAL):
        world.burst()
    world.command("stream_group", "adopt", "s", "g")
    world.relay()
    assert run(world, "stream_group", "adopt", "s/g", **staging)[0] == 0
    assert run(world, "stream_consume", "--burst", **staging)[0] == 0
    assert world.effects(using="other") == [3, 4, 5]
    world.command("stream_group", "adopt", "s", "g")
    world.burst()
    world.assert_in_order(6)


def test_a_running_worker_lets_go_of_a_group_that_is_adopted_and_serves_the_others(world, caplog):
    stream, other = world.declare(), world.declare("t", "h")
    world.background()
    wait_for(lambda: world.state().note_of("g"))
    staging = {"DATABASES": {"default": connections.settings["other"]}}
    assert run(world, "stream_group", "adopt", "s/g", **staging)[0] == 0
    publish_numbers(stream, range(3))
    publish_numbers(other, range(3))
    world.wait_for_effects(3, "h")
    wait_for(lambda: "belongs to another database" in caplog.text)
    assert (world.effects(), "refused" in world.problems()) == ([], True)


@pytest.mark.once
@pytest.mark.slow
def test_a_copied_or_deleted_sqlite_file(world, tmp_path):
    world.declare()
    world.declare(group="h")
    original, copy = sqlite(tmp_path / "db"), sqlite(tmp_path / "copy")
    publish = ("shell", "-c", "from streams_app import Stream; Stream('s').publish('t', {'n': 1})")
    migrate, burst = ("migrate", "--run-syncdb"), ("stream_consume", "--burst")
    assert [run(world, *command, **original)[0] for command in (migrate, publish, burst)] == [0] * 3
    shutil.copy(tmp_path / "db", tmp_path / "copy")
    assert re.search(REFUSAL, run(world, *burst, **copy)[1])

    (tmp_path / "db").unlink()
    assert [run(world, *command, **original)[0] for command in (migrate, publish)] == [0, 0]
    assert "stream_group adopt --all" in run(world, *burst, **original)[1]
    assert run(world, "stream_group", "adopt", "--all", **original)[0] == 0
    code, log = run(world, *burst, **original)
    assert (code, log.count("processed s/")) == (0, 2)


@on_postgres
@pytest.mark.slow
def test_a_clone_is_refused_while_the_original_works_and_takes_over_once_it_has_failed(world):
    world.declare()
    with PostgreSQL() as original:
        settings = original.create("shop")
        assert run(world, "migrate", "--run-syncdb", DATABASES={"default": settings})[0] == 0
        worker = world.worker(DATABASES={"default": settings})
        wait_for(lambda: any(node.call("KEYS", "*:alive:*") for node in world.topology.primaries()))
        with original.back_up() as clone:
            elsewhere = {"DATABASES": {"default": {**settings, "PORT": clone.port}}}
            code, log = run(world, "stream_consume", "--burst", **elsewhere)
            assert code == 1 and "another copy of this database" in log
            original.stop()
            assert run(world, "stream_consume", "--burst", **elsewhere)[0] == 0
        worker.kill()
