"""Clusters that change, sharded proxies, and managed hosts that close or expire connections."""

import pytest
from redis.crc import key_slot
from redis.credentials import CredentialProvider

from streams_app.broker import Broker, connection, server
from tests.test_connections import ACL_RULES, CLUSTER_ACL_RULES
from tests.world import publish_numbers
from tools.processes import HOST, free_port, wait_for
from tools.redis_servers import RedisCluster, RedisServer

pytestmark = pytest.mark.once


@pytest.fixture
def one_node_cluster(world):
    """It refuses a command whose keys are in several slots, as a sharded proxy does."""
    with RedisServer("--cluster-enabled", "yes", "--cluster-port", free_port()) as node:
        node.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        wait_for(lambda: b"cluster_state:ok" in node.call("CLUSTER", "INFO"))
        world.use(node)
        yield node
        world.stop_all()


@pytest.mark.parametrize(("cluster", "partitions"), [(False, 4), (True, 120)])
@pytest.mark.sampled(2)
def test_many_partitions_on_one_address(world, one_node_cluster, caplog, cluster, partitions):
    world.configure(CLUSTER=cluster)
    stream = world.declare(stream={"partitions": partitions})
    world.background()
    for start in (0, 20):
        publish_numbers(stream, range(start, start + 20), keys=10)
        world.wait_for_effects(start + 20)
    world.assert_in_order(40)
    assert "is waiting" not in caplog.text


@pytest.mark.slow
def test_a_cluster_goes_on_without_the_node_in_the_url(world):
    with RedisCluster(replicas=True) as cluster:
        world.use(cluster)
        stream = world.declare(stream={"partitions": 4})
        world.background()
        publish_numbers(stream, range(10), keys=10)
        world.wait_for_effects(10)
        cluster.nodes[0].stop()
        cluster.nodes[3].call("CLUSTER", "FAILOVER", "TAKEOVER")
        publish_numbers(stream, range(10, 20), keys=10)
        world.wait_for_effects(20)
        world.stop_all()
    world.assert_in_order(20)


def test_a_stream_is_served_while_its_slot_migrates(world):
    with RedisCluster() as cluster:
        world.use(cluster)
        stream, slot, old = world.declare(), key_slot(b"s"), cluster.holder_of("s")
        publish_numbers(stream, range(5))
        world.burst()
        new = next(node for node in cluster.nodes if node is not old)
        new.call("CLUSTER", "SETSLOT", slot, "IMPORTING", old.call("CLUSTER", "MYID"))
        old.call("CLUSTER", "SETSLOT", slot, "MIGRATING", new.call("CLUSTER", "MYID"))
        old.call("MIGRATE", HOST, new.port, "s", 0, 5000)
        rules = [rule.replace("shop:", "") for rule in [*ACL_RULES, *CLUSTER_ACL_RULES]]
        for node in cluster.nodes:
            node.call("ACL", "SETUSER", "streams", "on", ">secret", *rules)
        world.configure(REDIS_URL=f"redis://streams:secret@{HOST}:{old.port}")
        publish_numbers(stream, range(5, 10))
        world.burst()
    world.assert_in_order(10)


def test_a_connection_that_the_server_closed_while_idle_is_no_outage(world, own_redis):
    own_redis.call("CONFIG", "SET", "timeout", 1)
    with Broker() as broker:
        server.ping(broker)
        wait_for(lambda: len(own_redis.client().client_list()) == 1)
        assert broker.call("", "PING") == b"PONG"


def test_a_credential_provider_is_asked_again(world, own_redis, monkeypatch):
    class Tokens(CredentialProvider):
        user = "first"

        def get_credentials(self):
            return self.user, "token"

    for user in ("first", "second"):
        own_redis.call("ACL", "SETUSER", user, "on", ">token", "+@all", "~*")
    monkeypatch.setattr(connection, "RENEW_LOGIN_EVERY", 0.1)
    world.configure(REDIS_OPTIONS={"credential_provider": (tokens := Tokens())})
    with Broker() as broker:
        assert broker.call("", "ACL", "WHOAMI") == b"first"
        tokens.user = "second"
        wait_for(lambda: broker.call("", "ACL", "WHOAMI") == b"second")


def test_a_wait_for_entries_outlasts_one_that_is_deleted_as_it_is_added(world, own_redis):
    client, after = own_redis.client(), {"s": "0-0"}
    with Broker() as broker:
        assert broker.peek(after, 0) == {}
        wait_for(lambda: client.info("clients")["blocked_clients"] == 1)
        client.pipeline().xadd("s", {"n": 1}, id="1-0").xdel("s", "1-0").execute()
        assert broker.peek(after, 1) == {}
        client.xadd("s", {"n": 2}, id="2-0")
        assert wait_for(lambda: broker.peek(after, 1)) == {"s": ["2-0"]}
