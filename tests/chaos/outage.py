"""The parcels example against a carrier that limits its rate, and then goes down."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from http import HTTPStatus
from itertools import pairwise
from pathlib import Path

from example_project.parcels.carrier import Carrier
from tests.chaos.run import Result
from tests.chaos.system import ROOT
from tools.database_servers import PostgreSQL
from tools.processes import HOST, wait_for
from tools.redis_servers import RedisServer

PUBLISH = """
from example_project.parcels.streams import parcels
parcels.publish_many(
    {"type": "parcel.scanned", "data": {"scan": n}, "key": n %% %d} for n in range(%d)
)
"""
OPENED = "SELECT opened_at / 1e6::float FROM streams_app_handlerstate WHERE opened_at IS NOT NULL"
DEAD = "SELECT count(*) FROM streams_app_failedevent WHERE state = 'dead'"


def _judge(calls, events, opened_at, dead):
    accepted = [call.body for call in calls if call.status == HTTPStatus.OK]
    scans, by_parcel = [body["scan"] for body in accepted], {}
    for body in accepted:
        by_parcel.setdefault(body["parcel"], []).append(body["scan"])
    refused = sum(call.status == HTTPStatus.TOO_MANY_REQUESTS for call in calls)
    # A second worker may have one call on its way. After that, probes are a second or more apart.
    down = [c.time for c in calls if c.status == HTTPStatus.SERVICE_UNAVAILABLE]
    while_open = [moment for moment in down if moment > opened_at + 0.5]
    violations = {
        "lost": events - len(set(scans)),
        "doubled": len(scans) - len(set(scans)),
        "out of order": sum(a > b for own in by_parcel.values() for a, b in pairwise(own)),
        "undeserved dead letters": dead,
        "refusals beyond 2%": max(refused - len(calls) // 50, 0),
        "calls other than probes": sum(b - a < 1 for a, b in pairwise(while_open)),
    }
    return violations, f"{len(calls):,} calls, {refused} refused, {len(while_open)} probes"


def run_outage(*, events, keys, outage, say=lambda text: None):
    started, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="streams-chaos-"))
    with (
        PostgreSQL() as postgres,
        RedisServer() as redis,
        Carrier() as carrier,
        ExitStack() as stack,
    ):
        threading.Thread(target=carrier.serve_forever, daemon=True).start()
        stack.callback(carrier.shutdown)
        postgres.create("parcels")
        database = stack.enter_context(postgres.connect("parcels"))
        environment = os.environ | {
            "DJANGO_SETTINGS_MODULE": "example_project.settings",
            "DATABASE_URL": f"postgres://postgres@{HOST}:{postgres.port}/parcels",
            "REDIS_URL": redis.url,
            "CARRIER_URL": carrier.url,
        }
        log = stack.enter_context((folder / "log").open("w"))

        def manage(*arguments):
            command = [sys.executable, "manage.py", *arguments]
            return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)

        def accepted():
            return sum(call.status == HTTPStatus.OK for call in carrier.calls)

        assert manage("migrate", "-v0").wait() == 0
        for _ in range(2):
            worker = stack.enter_context(manage("stream_consume", "--stream", "parcels"))
            stack.callback(worker.terminate)
        assert manage("shell", "-c", PUBLISH % (keys, events)).wait() == 0
        wait_for(lambda: accepted() >= events // 3, "a third of the events", events)
        say(f"The carrier goes down for {outage} s, at {accepted():,} events")
        carrier.is_down, up_at = True, time.monotonic() + outage
        (opened_at,) = wait_for(lambda: database.execute(OPENED).fetchone(), "the breaker")
        time.sleep(max(up_at - time.monotonic(), 0))
        carrier.is_down = False
        wait_for(lambda: accepted() >= events, "the rest of the events", events + 60)
        violations, summary = _judge(
            carrier.calls, events, opened_at, *database.execute(DEAD).fetchone()
        )
    say(summary)
    result = Result(events, 1, {}, time.monotonic() - started, violations, [], folder)
    if result.clean:
        shutil.rmtree(folder)
    return result
