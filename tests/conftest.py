"""TEST_DATABASE and TEST_REDIS choose the private servers that the suite starts."""

import os
from collections import Counter
from unittest import mock

import pytest
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connections
from django.dispatch import Signal
from django.test import TransactionTestCase

from streams_app import signals
from streams_app.core.declarations import registry
from streams_app.db import identity
from streams_app.outbox.notify import waker
from tests.world import World
from tools.database_servers import DATABASES
from tools.redis_servers import TOPOLOGIES, RedisServer


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            cases[item.function] += 1
            if (cases[item.function] - 1) % sampled.args[0]:
                item.add_marker(pytest.mark.slow)
        if "world" in item.fixturenames:
            item.add_marker(pytest.mark.django_db(transaction=True, databases="__all__"))


@pytest.fixture(scope="session")
def database_server():
    with DATABASES[os.environ.get("TEST_DATABASE", "postgres")]() as server:
        yield server


def empty_tables(test_case):
    """Django would also remake every permission and content type, which outlasts most tests."""
    for alias in test_case._databases_names(include_mirrors=False):
        connection = connections[alias]
        tables = set(connection.introspection.django_table_names(only_existing=True))
        tables -= {"auth_permission", "django_content_type"}
        if connection.vendor == "postgresql":  # TRUNCATE makes new files for each.
            statements = ["; ".join(f'DELETE FROM "{table}"' for table in sorted(tables))]
        else:
            statements = connection.ops.sql_flush(no_style(), tables)
        connection.ops.execute_sql_flush(statements)
        identity.token_of(alias)


@pytest.fixture(scope="session")
def django_db_setup(database_server, django_test_environment, django_db_blocker):
    with django_db_blocker.unblock():
        for alias in connections:
            connections.settings[alias].update(database_server.create(f"streams_{alias}"))
        for alias in connections:
            call_command("migrate", database=alias, run_syncdb=True, verbosity=0)
    with mock.patch.object(TransactionTestCase, "_fixture_teardown", empty_tables):
        yield
    connections.close_all()


@pytest.fixture(scope="session")
def redis_topology():
    with TOPOLOGIES[os.environ.get("TEST_REDIS", "single")]() as topology:
        yield topology


@pytest.fixture
def example_declarations():
    """Ask for this to keep what the installed apps declare."""


@pytest.fixture(autouse=True)
def declarations(request, monkeypatch):
    if "example_declarations" not in request.fixturenames:
        monkeypatch.setattr(registry, "streams", {})
        monkeypatch.setattr(registry, "_groups", {})


@pytest.fixture(autouse=True)
def receivers(monkeypatch):
    """A weak receiver would otherwise outlive its test, until a collection."""
    for signal in vars(signals).values():
        if isinstance(signal, Signal):
            monkeypatch.setattr(signal, "receivers", list(signal.receivers))


@pytest.fixture
def world(redis_topology, settings, tmp_path, declarations, transactional_db):
    waker.reset()
    with World(redis_topology, settings, tmp_path) as world:
        yield world


@pytest.fixture
def own_redis(world):
    """A single server that the test may stop, fill or reconfigure."""
    with RedisServer() as server:
        world.use(server)
        yield server
        world.stop_all()


@pytest.fixture
def boss(world, admin_client):
    """A superuser's browser."""
    return admin_client
