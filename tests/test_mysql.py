import pytest
from django.core.checks import run_checks
from django.db import connection, connections

from streams_app import Stream
from streams_app.db.aliases import has_writable_outbox
from tests.world import on_mysql

pytestmark = on_mysql


@pytest.mark.parametrize("options", [{"isolation_level": "repeatable read"}, {"charset": "latin1"}])
def test_check_refuses_another_isolation_level_or_charset(world, monkeypatch, options):
    def errors():
        return {m.id for m in run_checks(tags=["streams", "database"], databases=["default"])}

    assert "streams_app.E011" not in errors()
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", options)
    assert "streams_app.E011" in errors()


def test_the_tables_are_checked_only_when_a_database_is_named(world):
    def errors(**options):
        return {m.id for m in run_checks(**options)}

    with connection.cursor() as cursor:
        cursor.execute("CREATE TABLE streams_app_narrow (name varchar(9)) CHARACTER SET latin1")
        try:
            assert "streams_app.E011" in errors(databases=["default"])
            assert "streams_app.E011" not in errors()
        finally:
            cursor.execute("DROP TABLE streams_app_narrow")


def test_more_events_than_fit_in_one_packet(world):
    stream = world.declare(batch=10)
    stream.publish_many({"type": "t", "data": {"n": n, "text": "x" * 700_000}} for n in range(100))
    world.burst()
    world.assert_in_order(100)


def test_a_handler_waits_for_locks_as_the_user_has_set(world):
    stream, seen = Stream("s"), []

    def lock_wait():
        with connection.cursor() as cursor:
            cursor.execute("SELECT @@session.innodb_lock_wait_timeout")
            return cursor.fetchone()

    stream.handler("t", group="g")(lambda event: seen.append(lock_wait()))
    stream.publish_many([{"type": "t", "data": {}}] * 2)
    world.burst()
    assert seen == [lock_wait()] * 2


def test_a_reader_is_not_taken_for_writable(world, database_server):
    def restart(*options):
        connection.close()
        database_server.stop()
        database_server.options = options
        database_server.start()

    with connection.cursor() as cursor:  # A read-only server cannot recover from a crash.
        cursor.execute("SET GLOBAL innodb_fast_shutdown = 0")
    try:
        restart("--innodb-read-only")
        assert not has_writable_outbox("default")
    finally:
        restart()
        for other in connections.all():
            other.close()
    assert has_writable_outbox("default")
