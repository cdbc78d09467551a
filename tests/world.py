"""A test's Redis, declarations and workers."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import urllib.request
from io import StringIO
from pathlib import Path

import pytest
from django.apps import apps
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connection, connections, transaction

from streams_app.broker import Broker, StreamKey
from streams_app.core.declarations import registry
from streams_app.models import GroupRecord, StoredEvent, StreamRecord
from streams_app.runtime.in_process import InProcess
from streams_app.runtime.options import WorkerOptions
from streams_app.runtime.signals import StopRequest
from tests.probe import script
from tests.probe.models import Effect
from tools.processes import children_of, wait_for

ROOT = Path(__file__).parent.parent
DATABASE = os.environ.get("TEST_DATABASE", "postgres")
several_writers = pytest.mark.skipif(DATABASE == "sqlite", reason="SQLite has one writer")
on_mysql = pytest.mark.skipif(DATABASE not in ("mariadb", "mysql"), reason="needs MySQL or MariaDB")
on_postgres = pytest.mark.skipif(DATABASE != "postgres", reason="needs PostgreSQL itself")


class Process:
    def __init__(self, script, arguments, environment, log):
        self.log_file = log
        with log.open("w") as output:
            command = [sys.executable, script, *map(str, arguments)]
            self.popen = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, process_group=0
            )

    @property
    def log(self):
        return self.log_file.read_text()

    def logged(self, text):
        wait_for(lambda: text in self.log, lambda: f"{text!r} in:\n{self.log}")
        return self

    def signal(self, number):
        self.popen.send_signal(number)

    def signal_all(self, number):
        """As Ctrl-C, systemd or a paused container does."""
        os.killpg(self.popen.pid, number)

    def children(self):
        return children_of(self.popen.pid)

    def wait(self):
        return self.popen.wait(90)

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        if self.popen.poll() is None:
            self.signal_all(signal.SIGKILL)
        self.wait()


class Latch:
    """Holds a scripted handler until the test opens it."""

    def __init__(self, path):
        self.path, self._calls = path, path.with_suffix(".calls")
        self.counted = {"calls": str(self._calls)}
        self.data = {"until": str(path), **self.counted}

    @property
    def calls(self):
        return len(self._calls.read_text()) if self._calls.exists() else 0

    def entered(self, times=1):
        wait_for(lambda: self.calls >= times, "the handler to start")

    def open(self):
        self.path.touch()


class _Warnings:
    def __init__(self):
        self.texts = []

    def filter(self, record):
        self.texts.append(str(record.msg))
        return True


class World:
    def __init__(self, topology, settings, folder):
        self.settings, self.folder = settings, folder
        self.declarations, self.processes, self.workers, self.latches = [], [], [], []
        self.overrides = {"WAKE_IN_TESTS": True}
        self.expects_repairs, self._warnings = False, _Warnings()
        self.use(topology)

    def __enter__(self):
        logging.getLogger("streams_app").addFilter(self._warnings)
        self.flush()
        GroupRecord.objects.all().delete()
        StreamRecord.objects.all().delete()
        return self

    def __exit__(self, *error):
        self.stop_all()
        for process in self.processes:
            print(process.log)
        logging.getLogger("streams_app").removeFilter(self._warnings)
        logs = [*(process.log for process in self.processes), *self._warnings.texts]
        # A repair would hide from the test that another mechanism had failed.
        has_repaired = any("had missed, and has queued" in log for log in logs)
        assert has_repaired == self.expects_repairs, f"The audit repaired a hole: {has_repaired}"

    def stop_all(self):
        for latch in self.latches:
            latch.open()
        for process in self.processes:
            process.kill()
        for worker, _ in self.workers:
            worker.stop.received = True
        for _, thread in self.workers:
            thread.join()

    def use(self, topology):
        self.topology = topology
        self.configure()

    def configure(self, **overrides):
        self.overrides |= overrides
        self.settings.STREAMS = {**self.topology.settings, **self.overrides}

    def declare(self, name="s", group="g", **declaration):
        self.declarations.append({"name": name, "group": group, **declaration})
        return script.declare(**self.declarations[-1])

    def forget_declarations(self):
        """As a deploy of other code would."""
        self.declarations.clear()
        registry.streams.clear()
        registry._groups.clear()

    def latch(self):
        self.latches.append(Latch(self.folder / f"latch{len(self.latches)}"))
        return self.latches[-1]

    # Running things

    def command(self, *arguments):
        output = StringIO()
        call_command(*map(str, arguments), stdout=output, stderr=output)
        return output.getvalue()

    def burst(self, *arguments):
        self.command("stream_consume", "--burst", *arguments)

    def relay(self):
        self.command("stream_relay", "--burst")

    def background(self, **options):
        """A worker in threads of this process."""
        worker = InProcess(WorkerOptions(**{"groups": registry.groups(), **options}), StopRequest())
        thread = threading.Thread(target=worker.run)
        self.workers.append((worker, thread))
        thread.start()
        wait_for(lambda: worker.worker.started, "a worker")
        return worker

    def at_import(self, code):
        """The environment in which processes run this as they load the project."""
        (self.folder / "next").write_text(code)
        (self.folder / "next").replace(self.folder / "at_import.py")
        return {"PYTHONPATH": str(self.folder), "TEST_IMPORT": "at_import"}

    def variables(self, **settings):
        given = {
            "DATABASES": connections.settings,
            "STREAMS": self.settings.STREAMS,
            "PROBE_DECLARATIONS": self.declarations,
            **settings,
        }
        variables = {"DJANGO_SETTINGS_MODULE": "tests.settings", "TEST_WORLD": json.dumps(given)}
        return os.environ | variables

    def spawn(self, *arguments, script=ROOT / "manage.py", environment=None, **settings):
        variables = self.variables(**settings) | (environment or {})
        log = self.folder / f"process{len(self.processes)}.log"
        self.processes.append(Process(script, arguments, variables, log))
        return self.processes[-1]

    def worker(self, *arguments, **settings):
        return self.spawn("stream_consume", *arguments, **settings)

    # Looking at Redis and the tables

    def redis(self, key="s"):
        return self.topology.holder_of(key).client()

    def flush(self):
        for server in self.topology.primaries():
            server.call("FLUSHALL")

    def state(self, stream="s", partition=-1):
        with Broker() as broker:
            return StreamKey(broker, stream, partition).inspect()

    def entries(self, key="s"):
        return [
            {name.decode(): value.decode() for name, value in fields.items()}
            for _, fields in self.redis(key).xrange(key)
        ]

    def pending(self, group="g", key="s"):
        return self.redis(key).xpending_range(key, group, "-", "+", 100_000)

    def strand(self, count=1, consumer="gone", group="g", key="s"):
        """Read entries as a worker that then dies, and return their IDs."""
        client = self.redis(key)
        if group not in self.state(key).groups:
            client.xgroup_create(key, group, "0")
        client.xreadgroup(group, consumer, {key: ">"}, count=count)
        rows = client.xpending_range(key, group, "-", "+", 100_000, consumer)
        return [row["message_id"].decode() for row in rows]

    def back_up(self, alias="default"):
        """Return a function that puts our tables and the effects back as they are now."""
        own = [m for m in apps.get_app_config("streams_app").get_models() if not m._meta.proxy]
        models = [model for model in [*own, Effect] if model._meta.managed]
        saved = {model: list(model._base_manager.using(alias)) for model in models}

        def restore():
            with transaction.atomic(using=alias), connections[alias].cursor() as cursor:
                for model, rows in saved.items():
                    cursor.execute(f"DELETE FROM {model._meta.db_table}")
                    model._base_manager.using(alias).bulk_create(rows)
                for statement in connections[alias].ops.sequence_reset_sql(no_style(), models):
                    cursor.execute(statement)

        return restore

    def status(self, *options):
        return json.loads(self.command("stream_status", "--json", *options))

    def problems(self, *options):
        return {problem["code"]: problem for problem in self.status(*options)["problems"]}

    def effects(self, group="g", column="n", using="default", **filters):
        rows = Effect.objects.using(using).filter(group=group, **filters).order_by("id")
        return list(rows.values_list(column, flat=True))

    def wait_for_effects(self, count, group="g", seconds=60):
        def describe():
            stored = list(StoredEvent.objects.values_list("state", "attempts", "error")[:5])
            return f"{count} effects, but found {self.effects(group)[:50]}; stored: {stored}"

        wait_for(lambda: Effect.objects.filter(group=group).count() >= count, describe, seconds)

    def assert_in_order(self, count, group="g", using="default"):
        """Each n in range(count) took effect once, and in rising order for its key."""
        by_key, applied = {}, self.effects(group, using=using)
        for key, n in zip(self.effects(group, "key", using), applied, strict=True):
            by_key.setdefault(key, []).append(n)
        assert sorted(applied) == list(range(count)), applied
        assert by_key == {key: sorted(numbers) for key, numbers in by_key.items()}, by_key


def publish_numbers(stream, numbers, keys=1, **data):
    stream.publish_many(
        {"type": "t", "data": {"n": n, **data}, "key": f"k{n % keys}"} for n in numbers
    )


def get(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(f"http://127.0.0.1:{port}{path}").read().decode()


def in_thread(function):
    def run():
        try:
            function()
        finally:
            connection.close()

    thread = threading.Thread(target=run)
    thread.start()
    return thread


def recorder(stream, *types, **handler):
    seen = []
    stream.handler(*types or ["t"], group="g", **handler)(seen.append)
    return seen


def numbers(events):
    return [event.data["n"] for event in events]
