"""TLS, ACL users and Unix sockets, from settings alone."""

import re
import subprocess

import pytest
from django.core.management import CommandError

from tests.world import ROOT, publish_numbers
from tools.processes import HOST, free_port
from tools.redis_servers import RedisServer


def assert_the_main_job_runs(world):
    stream = world.declare(stream={"keep": 1}, max_attempts=1)
    publish_numbers(stream, range(300))
    stream.publish("t", {"fails": 1})
    world.burst()
    world.assert_in_order(300)
    assert world.state().length < 300
    assert "Redis" not in world.command("stream_status")
    assert '"n": 299' in world.command("stream_tail", "s", "-n", 2)


def test_a_unix_socket_and_url_options_that_would_break_replies(world):
    with RedisServer("--unixsocket", "redis.sock") as server:
        options = "db=2&protocol=3&decode_responses=True&socket_timeout=0.001"
        world.configure(REDIS_URL=f"unix://{server.folder}/redis.sock?{options}")
        world.use(server)
        assert_the_main_job_runs(world)


def test_tls(world, tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    subject = ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:{HOST}"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files], check=True
    )
    tls = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with RedisServer("--tls-port", port, *tls) as server:
        world.use(server)
        world.configure(REDIS_URL=f"rediss://{HOST}:{port}")
        with pytest.raises(CommandError, match="certificate verify failed"):
            world.relay()
        world.configure(REDIS_OPTIONS={"ssl_ca_certs": str(certificate)})
        assert_the_main_job_runs(world)


def test_the_documented_acl_is_enough(world, own_redis):
    rules = re.search(
        r"ACL SETUSER streams on >\S+ (.*)", (ROOT / "docs/deployment.md").read_text()
    )
    own_redis.call("ACL", "SETUSER", "streams", "on", ">p@ss/word", *rules[1].split())
    world.configure(KEY_PREFIX="shop:", REDIS_URL=f"redis://streams:wrong@{HOST}:{own_redis.port}")
    with pytest.raises(CommandError, match="refused the login") as refusal:
        world.command("stream_relay")
    assert "wrong@" not in str(refusal.value)
    world.configure(REDIS_URL=f"redis://streams:p%40ss%2Fword@{HOST}:{own_redis.port}/1")
    assert_the_main_job_runs(world)
    assert {entry["object"] for entry in own_redis.client().acl_log()} <= {"AUTH", "client|setinfo"}
