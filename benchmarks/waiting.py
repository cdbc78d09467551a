"""Handlers that wait: many calls in flight, and what one tenant or destination costs the others."""

import time
from collections.abc import Callable
from typing import Any

from benchmarks.consumers import fill, peak_megabytes
from benchmarks.rig import CONSUME, Figures, Rig, Rigs
from benchmarks.timing import long_call, middle_rate
from tools.processes import wait_for

PEERS = ("taskiq", "faststream", "celery_gevent")
OURS = "SELECT processed_at / 1e6::float FROM streams_app_processedevent"
THEIRS = "SELECT at FROM benchmarks_called"
CONNECTIONS = "SELECT count(*) - 1 FROM pg_stat_activity WHERE datname = current_database()"
CONNECTIONS += " AND backend_type = 'client backend'"


def _until(rig: Rig, condition: Callable[[], Any], what: str) -> int:
    """Return the most connections that were open meanwhile."""
    seen = [0]
    wait_for(lambda: time.sleep(0.3) or seen.append(rig.one(CONNECTIONS)) or condition(), what, 180)
    return max(seen)


def _times(rig: Rig, query: str) -> list[float]:
    return sorted(at for (at,) in rig.database.execute(query))


def _until_done(rig: Rig, query: str, count: int) -> int:
    return _until(rig, lambda: rig.one(f"SELECT count(*) FROM ({query}) AS q") >= count, "calls")


def _async_calls(rig: Rig, at_once: int) -> Figures:
    count = 24_000
    fill(rig, "fill_outbox", count, 4000)
    with rig.running("ours", *CONSUME, handler="0.2 s", at_once=at_once) as pid:
        yield "connections", _until_done(rig, OURS, count)
        yield "memory", peak_megabytes(pid)
    yield "ours", middle_rate(_times(rig, OURS))
    for name in PEERS:
        own = count // (6 if name == "celery_gevent" else 2)  # That would take most of the run.
        rig.reset()
        rig.run(f"{name}_peer", "fill_calls", own)
        rig.settle()
        with rig.running(f"{name}_peer", "make_calls", at_once=at_once):
            _until_done(rig, THEIRS, own)
        yield name, middle_rate(_times(rig, THEIRS))


def async_calls(rigs: Rigs) -> Figures:
    fewer, more = (dict(_async_calls(rigs("fresh"), at_once)) for at_once in (1000, 4000))
    best = {name: max(fewer[name], more[name]) for name in ("ours", *PEERS)}
    for setting, found in (("1000 calls", fewer), ("calls", best)):
        yield from ((f"{setting} {name}", value) for name, value in found.items())
        yield f"{setting} best peer", max(found[name] for name in PEERS)


def sync_calls(rigs: Rigs) -> Figures:
    rig, count = rigs("fresh"), 4000
    fill(rig, "fill_outbox", count)
    with rig.running("ours", *CONSUME, handler="0.5 s"):
        yield "sync connections", _until_done(rig, OURS, count)
    times = _times(rig, OURS)
    # The calls end in waves, so compare whole waves: the second with the last but one.
    yield "sync ours", 3400 / (sum(times[3600:3800]) - sum(times[200:400])) * 200
    yield "sync ideal", 200 / 0.5


def long_calls(rigs: Rigs) -> Figures:
    """The rate is the ideal one times the share of the slots that are in a call."""
    rig, slots, start, end = rigs("fresh"), 5000, 3, 15
    fill(rig, "fill_outbox", 30_000, 10**9)
    with rig.running("ours", *CONSUME, handler="2 to 20 s") as pid:
        _until_done(rig, OURS, 1)
        time.sleep(end + 19)
        yield "long memory", peak_megabytes(pid)
    rows = rig.database.execute(OURS.replace(" FROM", ", business_id FROM"))
    calls = [(ended - long_call(business_id), ended) for ended, business_id in rows]
    first = min(began for began, _ in calls)
    busy = sum(max(min(b, first + end) - max(a, first + start), 0) for a, b in calls)
    yield "long ours", busy / (end - start) / 11
    yield "long ideal", slots / 11


def small_tenant(rigs: Rigs) -> Figures:
    rig, count = rigs("fresh"), 50_000
    fill(rig, "fill_for_two_tenants", count, 5000)
    small = f"{OURS} WHERE tenant = 'small'"
    with rig.running("ours", *CONSUME, handler="tenants"):
        _until_done(rig, small, 1)
        published = [rig.run("ours", "publish_for", "small") for _ in range(3)]
        _until_done(rig, small, 4)
    (first, *later), big = _times(rig, small), _times(rig, f"{OURS} WHERE tenant = 'big'")
    # An event is recorded at the end of its call.
    yield "tenant first wait", first - big[0]
    yield "tenant later wait", max(b - a for a, b in zip(published, later, strict=True)) - 0.2
    yield "tenant ours", (len(big) - 100) / (big[-1] - big[0])
    yield "tenant ideal", 100 / 0.2


def dead_destinations(rigs: Rigs) -> Figures:
    rig = rigs("fresh")
    fill(rig, "fill_for_hosts", 500, 20)
    with rig.running("ours", *CONSUME, handler="destinations"):
        rig.wait_for_relay()
        (first,) = rig.run("ours", "publish_steadily", 1)
        rig.wait_for_effects(1)
        yield "behind dead", rig.one("DELETE FROM benchmarks_effect RETURNING at") - first
        rig.database.execute("DELETE FROM streams_app_processedevent")
        committed = rig.run("ours", "publish_steadily", 1500)
        rig.wait_for_effects(1500)
    handled = rig.database.execute("SELECT n, at FROM benchmarks_effect")
    yield "beside dead", max(at - committed[n] for n, at in handled)
