"""The rest of an event's way: publishing, tracking, the relay, and large tables."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache

from benchmarks import history
from benchmarks.consumers import BACKLOG, peak_megabytes
from benchmarks.rig import ADMIN_APPS, CONSUME, RELAY, Figures, Rig, Rigs, cpu_seconds
from benchmarks.timing import seconds
from tools.database_servers import MariaDB, SQLite
from tools.processes import wait_for

RELAYED = 60_000


def publishing(rigs: Rigs) -> Figures:
    rig, count = rigs("fresh"), 2500
    rig.reset()
    before = rig.run("bare", "publish", count)
    for contender in ("ours", "celery_outbox", "jaiminho_peer"):
        rig.reset()
        with rig.running(contender, *(RELAY if contender == "ours" else ["relay"])):
            rig.wait_for_relay() if contender == "ours" else time.sleep(2)
            yield f"publish {contender}", rig.run(contender, "publish", count) * 1000
            wait_for(lambda: rig.queue_length() == count, "every event", 120)
        if contender == "ours":
            yield "publish bare", (before + rig.run("bare", "publish", count)) / 2 * 1000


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
    fresh, aged = rigs("fresh"), _with_history(rigs("aged"), history.add_old_rows)
    for name, rig in (("empty", fresh), ("aged", aged)):
        history.reset_keeping_history(rig) if rig is aged else rig.reset()
        count = BACKLOG * (4 if rig is aged else 1)
        rate = _relay_rate(rig, "ours", count)
        rig.settle()
        with rig.running("ours", *CONSUME) as pid:
            yield f"consume {name}", rig.effect_rate(count)
            yield f"memory {name}", peak_megabytes(pid)
    yield "relay aged", rate
    future = _with_history(rigs("future"), history.add_future_rows)
    history.reset_keeping_history(future)
    yield "relay future", _relay_rate(future, "ours", RELAYED)


def idling(rigs: Rigs) -> Figures:
    rig, span = rigs("idle"), 12
    rig.database.execute("ALTER DATABASE idle SET log_statement = 'all'")

    def totals(pid: int) -> list[float]:
        log = rig.postgres.log.read_text()
        commands = rig.redis.info("stats")["total_commands_processed"]
        return [cpu_seconds(pid) * 100, log.count("statement: "), commands]

    for size, handler, count in (("idle", "plain", 10), ("idle 200", "many", 200)):
        rig.reset()
        with rig.running("ours", *CONSUME, handler=handler) as pid:
            filling = ("fill_many_streams",) if handler == "many" else ("fill_outbox", count)
            rig.run("ours", *filling, handler=handler)
            rig.wait_for_effects(count)
            # Housekeeping goes over each stream twice before it counts as quiet.
            time.sleep(25 if handler == "many" else 6)
            before = totals(pid)
            time.sleep(span)
            after = totals(pid)
        for name, first, last in zip(("cpu", "queries", "commands"), before, after, strict=True):
            yield f"{size} {name}", (last - first) / span


def tracking(rigs: Rigs) -> Figures:
    rig, count = rigs("fresh"), 400
    rig.reset()
    with rig.running("ours", *RELAY):
        rig.wait_for_relay()
        yield from rig.run("tracking", "single_rows", count).items()
        wait_for(lambda: rig.redis.xlen("accounts") == count * 3, "every change", 120)
    rig.reset()
    yield from rig.run("tracking", "many_rows", 50_000).items()
    assert rig.one("SELECT count(*) FROM streams_app_outboxevent") == 200_000


def auditing(rigs: Rigs) -> Figures:
    rig, count = rigs("fresh"), 40_000
    rig.reset()
    rig.run("ours", "fill_outbox", count)
    rig.run("ours", *CONSUME, "--burst", handler="batch")
    yield "audit", count / seconds(lambda: rig.run("ours", "manage.py", "stream_audit"))


def sizes(rigs: Rigs) -> Figures:
    """A batch handler that writes nothing leaves only our own bytes."""
    rig, count = rigs("fresh"), 40_000

    def per_event(name: str, table: str, wal_before: int) -> Figures:
        yield f"{name} WAL", (rig.wal_bytes() - wal_before) / count
        for part, size in zip(("table", "indexes"), rig.bytes_of(table), strict=True):
            yield f"{name} {part}", size / count

    rig.reset()
    before = rig.wal_bytes()
    rig.run("ours", "fill_outbox", count)
    yield from per_event("published", "outboxevent", before)
    rig.run("ours", *RELAY, "--burst")
    yield from per_event("outbox", "outboxevent", before)
    before = rig.wal_bytes()
    rig.run("ours", *CONSUME, "--burst", handler="nothing")
    assert rig.one("SELECT count(*) FROM streams_app_processedevent") == count
    yield from per_event("dedup", "processedevent", before)
    yield "dedup stored", sum(rig.bytes_of("processedevent")) / count
    rig.database.execute("UPDATE django_migrations SET applied = applied - interval '1 year'")
    # Each gets a time of its own, as it has outside a batch.
    earlier = "processed_at - 40 * 86400e6 + id"
    rig.database.execute(f"UPDATE streams_app_processedevent SET processed_at = {earlier}")
    before = rig.wal_bytes()
    rig.run("ours", *CONSUME, "--burst", handler="nothing")
    assert rig.one("SELECT count(*) FROM streams_app_compactedevent") == count
    yield from per_event("compacted", "compactedevent", before)
    yield "compacted stored", sum(rig.bytes_of("compactedevent")) / count


class _DurableMariaDB(MariaDB):
    options = ("--innodb-flush-log-at-trx-commit=1",)


def other_databases(rigs: Rigs) -> Figures:
    rig = rigs("fresh")
    for name, kind in (("SQLite", SQLite), ("MariaDB", _DurableMariaDB)):
        rig.reset()
        with kind() as server:
            found = rig.run("portable", "costs", 1000, database=server.create("bench"))
        yield from ((f"{name} {figure}", value) for figure, value in found.items())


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
    pages += ["outboxevent/?state=unsent", "scheduledevent/", "processedevent/", "timeline/?q=7"]
    pages += ["timeline/?q=nothing", "timeline/?q=happened", "outboxevent/?q=nothing"]
    times = rig.run("ours", "admin_pages", pages, apps=ADMIN_APPS)
    rig.run("ours", *CONSUME, "--burst", "--no-relay", handler="many")
    history.add_a_week_of_figures(rig, [f"s{n}" for n in range(200)])
    pages = ["overview/?200", "timeline/?q=8"]
    pages += [f"overview/group/?stream=s7&group=g&range={name}" for name in ("hour", "day", "week")]
    times |= rig.run("ours", "admin_pages", pages, apps=ADMIN_APPS, handler="many")
    print("   ", {page: round(value, 2) for page, value in times.items()})
    yield "admin median", statistics.median(times.values())
    yield "admin slowest", max(times.values())
