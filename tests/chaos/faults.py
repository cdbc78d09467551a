"""Each fault does its damage, lets the system suffer for a while, and mends only the cause."""

import os
import signal
from contextlib import suppress

import redis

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


def _freeze(role):
    def freeze(system, rng):
        process = _some_process(system, rng, role)
        os.killpg(process.pid, signal.SIGSTOP)
        system.run_for(rng.uniform(1, 6))  # On both sides of CLAIM_AFTER.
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
        system.run_for(rng.uniform(1, 6))
        os.kill(child, signal.SIGCONT)


def _some_primary(system, rng):
    return system.topology.holder_of(rng.choice(system.keys))


def flush(system, rng):
    _some_primary(system, rng).call("FLUSHALL")


def roll_back(system, rng):
    server = _some_primary(system, rng)
    server.call("SAVE")
    system.run_for(rng.uniform(0.5, 2))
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


def fail_handlers(system, rng):
    system.failing.touch()
    system.run_for(rng.uniform(0.5, 1.5))
    system.failing.unlink()


def take_service_down(system, rng):
    """For longer than all of an event's attempts would last."""
    system.outage.touch()
    system.run_for(rng.uniform(5, 6))
    system.outage.unlink()


FAULTS = {
    **{f"SIGKILL a {role}": _kill(role) for role in ("worker", "relay", "producer")},
    **{f"SIGSTOP a {role}": _freeze(role) for role in ("worker", "relay", "producer")},
    "SIGKILL a child": kill_child,
    "SIGSTOP a child": freeze_child,
    "flush Redis": flush,
    "roll Redis back": roll_back,
    "fill Redis": fill,
    "fail Redis over": fail_over,
    "cut all connections": cut_connections,
    "restart PostgreSQL": restart_postgres,
    "make handlers fail": fail_handlers,
    "take a service down": take_service_down,
}


def schedule(rng, count):
    """Every kind once before any kind again."""
    names = []
    while len(names) < count:
        names += rng.sample(sorted(FAULTS), len(FAULTS))
    return names[:count]
