"""Each measure runs every contender once, and yields (figure, value)."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks import history
from benchmarks.fairness import Figures, fairness
from benchmarks.rig import ADMIN_APPS, CONSUME, RELAY, Rig, cpu_seconds
from tools.processes import children_of, wait_for

Rigs = Callable[[str], Rig]
BACKLOG = 6000
RELAYED = 60_000


def publishing(rigs: Rigs) -> Figures:
    rig, count = rigs("fresh"), 2500
    rig.reset()
    yield "publish bare", rig.run("bare", "publish", count) * 1000
    for contender in ("ours", "celery_outbox", "jaiminho_peer"):
        rig.reset()
        with rig.running(contender, *(RELAY if contender == "ours" else ["relay"])):
            rig.wait_for_relay() if contender == "ours" else time.sleep(2)
            yield f"publish {contender}", rig.run(contender, "publish", count) * 1000
            wait_for(lambda: rig.queue_length() == count, "every event", 120)


def _relay_rate(rig: Rig, contender: str, count: int) -> float:
    rig.run(contender, "fill_outbox", count)
    rig.settle()
    with rig.running(contender, *(RELAY if contender == "ours" else ["relay"])):
        rate = rig.arrival_rate(count)
        if contender == "ours":
            unsent = "SELECT 1 FROM streams_app_outboxevent WHERE state = 2 LIMIT 1"
            wait_for(lambda: not rig.one(f"SELECT EXISTS ({unsent})"), "the last batch")
    return rate


def relaying(rigs: Rigs) -> Figures:
    rig = rigs("fresh")
    for contender, count in (("bare", RELAYED), ("ours", RELAYED), ("celery_outbox", 4000)):
        rig.reset()
        yield f"relay {contender}", _relay_rate(rig, contender, count)


def _peak_megabytes(pid: int) -> float:
    """Of the largest process. A supervisor shares nearly all of its own with its child."""
    statuses = (Path(f"/proc/{one}/status").read_text() for one in [pid, *children_of(pid)])
    return max(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024


def _consume(
    rig: Rig, contender: str, count: int, threads: int = 1, **options: Any
) -> tuple[float, float]:
    """The rate on a backlog that is already in Redis, and the worker's peak memory."""
    if contender == "ours":
        rig.run("ours", "fill_outbox", count)
        rig.run("ours", *RELAY, "--burst")
        command: Any = (*CONSUME, "--threads", threads)
    else:
        rig.run(contender, "fill_queue", count)
        command = ("consume", threads) if threads > 1 else ("consume",)
    rig.settle()
    with rig.running(contender, *command, **options) as pid:
        return rig.effect_rate(count), _peak_megabytes(pid)


def consuming(rigs: Rigs) -> Figures:
    rig = rigs("fresh")
    for contender in ("bare", "ours", "dramatiq_peer", "celery_peer", "faststream_peer"):
        rig.reset()
        rate, memory = _consume(rig, contender, BACKLOG if contender in ("bare", "ours") else 3000)
        yield f"consume {contender}", rate
        if contender == "ours":
            yield "memory ours", memory
    rig.reset()
    yield "consume batch", _consume(rig, "ours", 50_000, handler="batch")[0]


def slow_commits(rigs: Rigs) -> Figures:
    rig = rigs("slow")
    for setting in ("commit_delay = 1000", "commit_siblings = 0"):
        rig.database.execute(f"ALTER DATABASE slow SET {setting}")
    for contender in ("ours", "dramatiq_peer"):
        rig.reset()
        yield f"slow commits {contender}", _consume(rig, contender, 4000, threads=8)[0]


def scaling(rigs: Rigs) -> Figures:
    rig = rigs("fresh")
    ready = "SELECT count(*) FROM streams_app_lease WHERE name LIKE 'worker:%'"
    disorder = (
        "SELECT count(*) FROM (SELECT n < lag(n) OVER (PARTITION BY key ORDER BY id) AS late "
        "FROM benchmarks_effect) AS effects WHERE late"
    )
    for workers in (1, 8):
        rig.reset()
        with ExitStack() as stack:
            for _ in range(workers):
                stack.enter_context(rig.running("ours", *CONSUME, handler="slow"))
            wait_for(lambda: rig.one(ready) == workers, "the workers")  # noqa: B023
            rig.run("ours", "fill_outbox", 300 * workers, 100)
            yield f"scaling {workers}", rig.effect_rate(300 * workers)
        assert rig.one(disorder) == 0


def latency(rigs: Rigs) -> Figures:
    rig, count = rigs("fresh"), 600
    for contender, command in (("bare", ["consume"]), ("ours", CONSUME)):
        rig.reset()
        with rig.running(contender, *command):
            rig.wait_for_relay() if contender == "ours" else wait_for(
                lambda: rig.redis.exists("bench")
            )
            committed = rig.run(contender, "publish_steadily", count)
            rig.wait_for_effects(count)
        handled = rig.database.execute("SELECT n, at FROM benchmarks_effect WHERE n >= 50")
        cuts = statistics.quantiles([(at - committed[n]) * 1000 for n, at in handled], n=100)
        yield f"p50 {contender}", cuts[49]
        yield f"p99 {contender}", cuts[98]


@cache
def _with_history(rig: Rig, fill: Callable[[Rig], None]) -> Rig:
    fill(rig)
    return rig


def large_tables(rigs: Rigs) -> Figures:
    aged = _with_history(rigs("aged"), history.add_old_rows)
    history.reset_keeping_history(aged)
    yield "relay aged", _relay_rate(aged, "ours", BACKLOG * 10)
    aged.settle()
    with aged.running("ours", *CONSUME) as pid:
        yield "consume aged", aged.effect_rate(BACKLOG * 10)
        yield "memory aged", _peak_megabytes(pid)
    future = _with_history(rigs("future"), history.add_future_rows)
    history.reset_keeping_history(future)
    yield "relay future", _relay_rate(future, "ours", RELAYED)


def idling(rigs: Rigs) -> Figures:
    rig, seconds = rigs("idle"), 20
    rig.database.execute("ALTER DATABASE idle SET log_statement = 'all'")
    rig.reset()

    def totals(pid: int) -> list[float]:
        log = rig.postgres.log.read_text()
        commands = rig.redis.info("stats")["total_commands_processed"]
        return [cpu_seconds(pid) * 100, log.count("statement: "), commands]

    with rig.running("ours", *CONSUME) as pid:
        rig.run("ours", "fill_outbox", 10)
        rig.wait_for_effects(10)
        time.sleep(6)
        before = totals(pid)
        time.sleep(seconds)
        after = totals(pid)
    for name, first, last in zip(("cpu", "queries", "commands"), before, after, strict=True):
        yield f"idle {name}", (last - first) / seconds


def tracking(rigs: Rigs) -> Figures:
    rig = rigs("fresh")
    rig.reset()
    with rig.running("ours", *RELAY):
        rig.wait_for_relay()
        yield from rig.run("ours", "tracking", 100_000).items()
        wait_for(lambda: rig.redis.xlen("accounts") == 100_500, "every change", 120)


def admin_pages(rigs: Rigs) -> Figures:
    rig = _with_history(rigs("aged"), history.add_old_rows)
    history.reset_keeping_history(rig)
    history.add_dead_letters(rig, 100_000)
    rig.run("bare", "fill_queue", 150_000)
    rig.redis.xgroup_create("bench", "g", "0")
    for _ in range(10):
        rig.redis.xreadgroup("g", "gone", {"bench": ">"}, count=10_000)
    pages = ["overview/", "deadletter/", "deadletter/causes/", "deadletter/?q=7", "failedevent/"]
    pages += ["pendingentry/", "pendingentry/?idle=9999", "outboxevent/", "outboxevent/?q=7"]
    pages += ["outboxevent/?state__exact=2", "scheduledevent/", "processedevent/", "timeline/?q=7"]
    seconds = rig.run("ours", "admin_pages", pages, apps=ADMIN_APPS)
    print("   ", {page: round(value, 2) for page, value in seconds.items()})
    yield "admin median", statistics.median(seconds.values())
    yield "admin slowest", max(seconds.values())


MEASURES = {
    measure.__name__: measure
    for measure in (
        publishing,
        relaying,
        consuming,
        slow_commits,
        scaling,
        fairness,
        latency,
        large_tables,
        idling,
        tracking,
        admin_pages,
    )
}
