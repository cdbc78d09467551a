"""Each fault does its damage, lets the system suffer for a while, and mends only the cause."""

import os
import re
import signal
import time
import uuid
from contextlib import suppress

import redis

from tests.chaos.operators import COMMANDS
from tools.processes import HOST, children_of, wait_for
from tools.redis_servers import RedisCluster, RedisSentinel, RedisServer


def _some_process(system, rng, role):
    return system.processes[
        rng.choice([name for name in sorted(system.processes) if name[0] == role])
    ]


def _kill(role):
    def kill(system, rng):
        _some_process(system, rng, role).kill()

    return kill


def _frozen_for(system, rng):
    """On both sides of CLAIM_AFTER. Where that is long, one freeze in four outlasts it."""
    return rng.uniform(1, 6) + (system.claim_after if rng.random() < 0.25 else 0)


def _freeze(role):
    def freeze(system, rng):
        process = _some_process(system, rng, role)
        os.killpg(process.pid, signal.SIGSTOP)
        system.run_busily_for(_frozen_for(system, rng))
        os.killpg(process.pid, signal.SIGCONT)

    return freeze


def _some_child(system, rng):
    """A worker process under its supervisor."""

    def children():
        system.supervise()
        return children_of(_some_process(system, rng, "worker").pid)

    return wait_for(children, "a supervisor to start a child")[0]


def kill_child(system, rng):
    with suppress(ProcessLookupError):
        os.kill(_some_child(system, rng), signal.SIGKILL)


def freeze_child(system, rng):
    child = _some_child(system, rng)
    with suppress(ProcessLookupError):
        os.kill(child, signal.SIGSTOP)
        system.run_busily_for(_frozen_for(system, rng))
        os.kill(child, signal.SIGCONT)


def hang_at_start(system, rng):
    def given_up():
        logs = system.folder.glob("worker*.log")
        return sum(len(re.findall(r"hung for \d+ s while it", log.read_text())) for log in logs)

    name, before = ("worker", rng.randrange(2)), given_up()
    # First, or a child that is still starting would take the hang and be stopped with it.
    system.stop(name)
    system.stall.touch()
    system.start(name)
    system.run_until(lambda: given_up() > before, "a start that hangs to be given up")


def leave_a_program_behind(system, rng):
    """A handler starts it, and then ends its own worker."""
    system.littered.unlink(missing_ok=True)  # Earlier process IDs may be in use again by now.
    system.litter.touch()
    system.run_busily_until(lambda: not system.litter.exists(), "a handler to start a program")
    system.run_for(1)
    system.run_until(lambda: not system.programs_left_behind(), "that program to be ended")


def _until_it_goes_on(system):
    """Both the relay and the workers, on new connections."""
    newest, effect = system.committed() + 1, system.last_effect()
    system.run_busily_until(lambda: system.committed() > newest, "new events")
    (row_id,) = system.rows("SELECT max(id) FROM streams_app_outboxevent")[0]
    unsent = f"streams_app_outboxevent WHERE state < 3 AND id <= {row_id}"
    system.run_until(lambda: not system.count(unsent), "the relay to go on")
    system.run_busily_until(lambda: system.last_effect() > effect + 100, "the workers to go on")


def silence_postgres(system, rng):
    system.to_postgres.silence()
    _until_it_goes_on(system)


def silence_redis(system, rng):
    """Sentinels and Clusters give out addresses of their own, so there a node is frozen."""
    if system.to_redis:
        system.to_redis.silence()
    else:
        (server := _some_primary(system, rng).process).send_signal(signal.SIGSTOP)
        system.run_for(rng.uniform(3.5, 5))
        server.send_signal(signal.SIGCONT)
        _settle(system.topology)
    _until_it_goes_on(system)


def _some_primary(system, rng):
    return system.topology.holder_of(rng.choice(list(system.groups_by_key)))


def flush(system, rng):
    _some_primary(system, rng).call("FLUSHALL")


def roll_back(system, rng):
    server = _some_primary(system, rng)
    server.call("SAVE")
    system.run_for(rng.uniform(0.5, 2))
    _restart(system, server)


def _restart(system, server):
    server.stop()
    server.start()
    _settle(system.topology)


def fill(system, rng):
    server = _some_primary(system, rng)
    server.call("CONFIG", "SET", "maxmemory", 1)
    system.run_for(rng.uniform(1, 2))
    server.call("CONFIG", "SET", "maxmemory", 0)


def fail_over(system, rng):
    topology = system.topology
    if isinstance(topology, RedisSentinel):
        (old,) = topology.primaries()
        topology.fail_over()
        wait_for(lambda: system.supervise() or not old.is_primary(), "a demotion", 60)
    elif isinstance(topology, RedisCluster):
        old = _some_primary(system, rng)
        replica = next(
            node for node in topology.nodes if node.call("INFO").get("master_port") == old.port
        )
        replica.call("CLUSTER", "FAILOVER", "TAKEOVER")
        wait_for(lambda: not old.is_primary(), "a demotion")
    else:
        _swap_in_a_lagging_replica(system, rng)
    _settle(topology)


def _swap_in_a_lagging_replica(system, rng):
    """As a managed service does: the same address leads to a replica that missed some writes."""
    old = system.topology
    with RedisServer() as new:
        new.call("REPLICAOF", HOST, old.port)
        wait_for(new.is_in_sync, "the replica")
        new.call("REPLICAOF", "NO", "ONE")
        system.run_for(rng.uniform(0.3, 1.5))
        old.stop()
        with suppress(redis.ConnectionError):
            new.call("CONFIG", "SET", "port", old.port)
        old.process, old.folder, new.process, new.folder = new.process, new.folder, None, old.folder
        old.log = old.folder / "log"


def _settle(topology):
    if isinstance(topology, RedisCluster):
        wait_for(topology.is_up, "the cluster", 60)
    for node in getattr(topology, "nodes", ()):
        if isinstance(topology, RedisSentinel):
            # A restarted node has forgotten its role.
            (primary,) = topology.primaries()
            node.call("REPLICAOF", *(("NO", "ONE") if node is primary else (HOST, primary.port)))
    for node in getattr(topology, "nodes", ()):
        wait_for(lambda node=node: node.is_primary() or node.is_in_sync(), "replication", 60)


def cut_connections(system, rng):
    _some_primary(system, rng).call("CLIENT", "KILL", "TYPE", "normal")
    with system.postgres.connect() as database:
        database.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'chaos'"
        )


def restart_postgres(system, rng):
    system.postgres.stop()
    system.run_for(rng.uniform(0, 1))
    system.postgres.start()


def crash_in_a_backlog(system, rng):
    """While workers are at full speed, so that it strikes among their commits."""
    workers = [process for name, process in system.processes.items() if name[0] == "worker"]
    for process in workers:
        os.killpg(process.pid, signal.SIGSTOP)
    system.allow(enough := system.committed() + 600)
    system.run_until(lambda: system.committed() >= enough, "a backlog")
    before = system.last_effect()
    # A process that is killed takes the others with it, but leaves the server's start time.
    victim = system.postgres.ask(
        "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'"
    )
    for process in workers:
        os.killpg(process.pid, signal.SIGCONT)
    done, deadline = before + rng.randint(600, 1000), time.monotonic() + 3
    with system.postgres.connect("chaos") as database:
        question = "SELECT max(id) FROM ledger_effect"
        while (
            time.monotonic() < deadline and (database.execute(question).fetchone()[0] or 0) < done
        ):
            time.sleep(0.02)
    if rng.random() < 0.5:
        restart_postgres(system, rng)
    else:
        os.kill(victim, signal.SIGKILL)
        wait_for(lambda: victim not in children_of(system.postgres.process.pid), "the crash")
        wait_for(system.postgres.answers, "the recovery", 120)


def restore_postgres(system, rng):
    backup = system.postgres.back_up()
    system.run_busily_for(rng.uniform(1, 3))
    system.postgres.replace_with(backup)


def roll_back_around_a_restore(system, rng):
    """Redis loses entries that the restore makes owed again, and then the rewind itself."""
    server = _some_primary(system, rng)
    server.call("SAVE")
    system.run_busily_for(0.3)
    backup = system.postgres.back_up()
    system.run_busily_for(rng.uniform(0.5, 1.5))
    _restart(system, server)
    system.run_busily_for(rng.uniform(1, 2))
    server.call("SAVE")
    # Workers can rewind while `replace_with` is still deleting the old files.
    since = f"streams_app_checkpoint WHERE term > {time.time_ns() // 1000}"
    system.postgres.replace_with(backup)
    system.run_until(lambda: system.count(since), "a rewind")
    _restart(system, server)


def promote_replica(system, rng):
    """One that has missed the last commits."""
    replica = system.postgres.back_up(replica=True)
    replica.start()
    wait_for(lambda: replica.ask("SELECT status FROM pg_stat_wal_receiver"), "replication", 120)
    system.run_busily_for(0.5)
    replica.ask("ALTER SYSTEM SET primary_conninfo = ''")
    replica.ask("SELECT pg_reload_conf()")
    system.run_busily_for(rng.uniform(0.02, 1))
    system.postgres.replace_with(replica)
    system.postgres.ask("SELECT pg_promote()")


def fill_with_acknowledged(system, rng):
    """Nobody mends this one: it has to heal."""
    key = rng.choice(system.keys)
    server, filler = system.topology.holder_of(key), {"specversion": "1.0", "type": "filler"}
    with server.client() as client:
        for _ in range(200):
            client.xadd(key, {**filler, "id": uuid.uuid4().hex, "data": f'"{"x" * 100_000}"'})
        limit = client.info("memory")["used_memory"] - 5_000_000
        client.config_set("maxmemory", limit)
        try:
            system.run_busily_until(lambda: client.info("memory")["used_memory"] < limit, "room")
        finally:
            client.config_set("maxmemory", 0)


def delete_entries(system, rng):
    """Among the newest, while the workers stand still, so that most are unread."""
    workers = [process for name, process in system.processes.items() if name[0] == "worker"]
    for process in workers:
        os.killpg(process.pid, signal.SIGSTOP)
    system.run_busily_for(1)
    newest = "SELECT * FROM streams_app_outboxevent ORDER BY id DESC LIMIT 300"
    sent = system.rows(
        f"SELECT stream, partition, position FROM ({newest}) AS newest WHERE state = 4"
    )
    for stream, partition, position in rng.sample(sent, min(len(sent), 10)):
        key = stream if partition < 0 else f"{stream}:{partition}"
        system.topology.holder_of(key).call("XDEL", key, "{}-{}".format(*divmod(position, 10**6)))
    for process in workers:
        os.killpg(process.pid, signal.SIGCONT)


def deploy(system, rng):
    """The next release renames a group, and changes the types of a `once_per` handler."""
    system.migrate_to_next_release()
    for names in ([("worker", 0), ("relay", 0)], [("worker", 1), ("relay", 1)]):
        for name in names:
            system.restart(name)
        system.run_busily_for(rng.uniform(1, 3))


def skew_keys(system, rng):
    system.skewed.touch()
    system.run_busily_for(rng.uniform(1, 3))
    system.skewed.unlink()


def fail_handlers(system, rng):
    system.failing.touch()
    system.run_for(rng.uniform(0.5, 1.5))
    system.failing.unlink()


def take_service_down(system, rng):
    """For longer than all of an event's attempts would last, and on enough keys for a breaker."""
    _until_it_goes_on(system)
    system.outage.touch()
    system.run_busily_for(rng.uniform(5, 6))
    system.outage.unlink()


FAULTS = {
    **{f"SIGKILL a {role}": _kill(role) for role in ("worker", "relay", "producer")},
    **{f"SIGSTOP a {role}": _freeze(role) for role in ("worker", "relay", "producer")},
    "SIGKILL a child": kill_child,
    "SIGSTOP a child": freeze_child,
    "hang at start-up": hang_at_start,
    "leave a program behind": leave_a_program_behind,
    "silence PostgreSQL": silence_postgres,
    "silence Redis": silence_redis,
    "flush Redis": flush,
    "roll Redis back": roll_back,
    "fill Redis": fill,
    "fail Redis over": fail_over,
    "cut all connections": cut_connections,
    "restart PostgreSQL": restart_postgres,
    "crash in a backlog": crash_in_a_backlog,
    "restore PostgreSQL": restore_postgres,
    "promote a replica": promote_replica,
    "take both back": roll_back_around_a_restore,
    "fill Redis for good": fill_with_acknowledged,
    "delete entries": delete_entries,
    "deploy a release": deploy,
    "skew the keys": skew_keys,
    "make handlers fail": fail_handlers,
    "take a service down": take_service_down,
    **COMMANDS,
}


QUICK = [*(name for name in FAULTS if "SIGKILL" in name), "flush Redis", "cut all connections"]


def schedule(rng, count, more_quick):
    """In shuffled rounds. Each has every kind once, and the quick ones `more_quick` times more."""
    names, kinds = [], sorted(FAULTS) + QUICK * more_quick
    while len(names) < count:
        names += rng.sample(kinds, len(kinds))
    return names[:count]
