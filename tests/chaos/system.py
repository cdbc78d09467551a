"""Real producers, relays and workers on private servers."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import redis

from tests.chaos.promises import GROUPS_OF_FEATURES, OF_LEDGER, TASKS
from tools.proxy import Proxy
from tools.redis_servers import RedisServer

ROOT = Path(__file__).parent.parent.parent
FEATURES = "features"
ROLES = {"worker": 2, "relay": 2, "producer": 2}
# So that a run of a few minutes has many takeovers and many turns of housekeeping.
SHORT_TIMERS = {"CLAIM_AFTER": 3, "REDIS_TIMEOUT": 2, "HOUSEKEEPING_EVERY": 2}
DEFAULT_CLAIM_AFTER = 30


def kill_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class System:
    def __init__(
        self, postgres, topology, folder, *, seed, partitions, sabotage, timers, notes_signals=False
    ):
        self.claim_after = timers.get("CLAIM_AFTER", DEFAULT_CLAIM_AFTER)
        self.postgres, self.topology, self.folder, self.seed = postgres, topology, folder, seed
        self.keys = ["ledger"] if partitions == 1 else [f"ledger:{n}" for n in range(partitions)]
        self.groups_by_key = dict.fromkeys(self.keys, len(OF_LEDGER)) | {
            FEATURES: GROUPS_OF_FEATURES,
            TASKS: 1,
        }
        self.mended = folder / "mended"
        self.failing, self.outage = folder / "failing", folder / "outage"
        self.skewed, self.release = folder / "skewed", 0
        self.signals = folder / "signals"
        self.stall, self.litter, self.littered = (
            folder / n for n in ("stall", "litter", "littered")
        )
        self.to_postgres = Proxy(postgres.port)
        self.to_redis = Proxy(topology.port) if isinstance(topology, RedisServer) else None
        self._proxies = ExitStack()
        settings = {
            "DATABASES": {"default": postgres.create("chaos")},
            "STREAMS": topology.settings | timers,
            "CHAOS_PARTITIONS": partitions,
            "CHAOS_FAILING": str(self.failing),
            "CHAOS_OUTAGE": str(self.outage),
            "CHAOS_MENDED": str(self.mended),
            "CHAOS_SKEWED": str(self.skewed),
            "CHAOS_SIGNALS": str(self.signals) if notes_signals else "",
            "CHAOS_STALL": str(self.stall),
            "CHAOS_LITTER": str(self.litter),
            "CHAOS_LITTERED": str(self.littered),
            "CHAOS_PROXIES": [self.to_postgres.port, self.to_redis and self.to_redis.port],
            "CHAOS_SABOTAGE": sabotage,
        }
        variables = {
            "DJANGO_SETTINGS_MODULE": "tests.chaos.settings",
            "CHAOS_SETTINGS": json.dumps(settings),
        }
        self.environment = os.environ | variables
        self.processes, self.starts, self.surprises = {}, 0, []
        self.allow(0)

    def __enter__(self):
        for proxy in filter(None, (self.to_postgres, self.to_redis)):
            self._proxies.enter_context(proxy)
        self.migrate_to_next_release()
        for role, count in ROLES.items():
            for number in range(count):
                self.start((role, number))
        return self

    def __exit__(self, *error):
        for process in self.processes.values():
            kill_group(process)
        self._proxies.close()

    def manage(self, *arguments, **options):
        command = [sys.executable, "manage.py", *arguments]
        return subprocess.run(command, cwd=ROOT, env=self.environment, text=True, **options)

    def operate(self, *arguments):
        """Run a command beside some traffic. An operator tries again if an outage ends it."""
        for _ in range(3):
            with (self.folder / "operator.log").open("a") as log:
                command = [sys.executable, "manage.py", *arguments]
                process = subprocess.Popen(
                    command, cwd=ROOT, env=self.environment, stdout=log, stderr=log
                )
            self.allow(self.committed() + 100)
            # An audit reads all events so far, which takes over a minute late in a long run.
            self.run_until(lambda one=process: one.poll() is not None, arguments[0], seconds=600)
            if not process.wait():
                return
        self.surprises.append(f"{arguments[0]} failed; see operator.log")

    def migrate_to_next_release(self):
        self.release += 1
        self.environment["CHAOS_RELEASE"] = str(self.release)
        self.manage("migrate", "--run-syncdb", "-v0", check=True)

    def stop_all(self):
        for name in list(self.processes):
            self.stop(name)

    def restart(self, name):
        self.stop(name)
        self.start(name)

    def stop(self, name):
        process = self.processes.pop(name)
        process.terminate()
        try:
            if process.wait(60) not in (0, -signal.SIGTERM, -signal.SIGKILL):
                self.surprises.append(f"{name} stopped with {process.returncode}")
        except subprocess.TimeoutExpired:  # The run fails, but its events are still judged.
            self.surprises.append(f"{name} did not stop within a minute")
            kill_group(process)

    def start(self, name):
        self.starts += 1
        role, number = name
        arguments = {
            "worker": [
                "manage.py",
                "stream_consume",
                "-v0",
                *[["--processes", "2"], ["--no-relay", "--threads", "2"]][number],
            ],
            "relay": ["manage.py", "stream_relay", "-v0"],
            "producer": [
                "-m",
                "tests.chaos.producer",
                f"{self.seed}-{self.starts}",
                self.folder / "allowance",
            ],
        }
        with (self.folder / f"{role}{number}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, *arguments[role]],
                cwd=ROOT,
                env=self.environment | ({} if role == "producer" else {"CHAOS_BY_PROXY": "1"}),
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def supervise(self):
        """Restart what has ended, as systemd would, and note any exit that has no excuse."""
        for name, process in list(self.processes.items()):
            if process.poll() is not None:
                last_line = (
                    (self.folder / "{}{}.log".format(*name)).read_text().strip().rpartition("\n")[2]
                )
                if process.returncode != -signal.SIGKILL:
                    self.surprises.append(f"{name} exited with {process.returncode}: {last_line}")
                self.start(name)

    def run_for(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.supervise()
            time.sleep(0.05)

    def allow(self, events):
        (self.folder / "next").write_text(str(events))
        (self.folder / "next").replace(self.folder / "allowance")

    def run_busily_for(self, seconds):
        deadline = time.monotonic() + seconds
        self.run_busily_until(lambda: time.monotonic() > deadline, "time to pass")

    def run_until(self, condition, what, meanwhile=lambda: None, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                self.surprises.append(f"waited in vain for {what}")
                return
            meanwhile()
            self.run_for(0.1)

    def run_busily_until(self, condition, what):
        """With some traffic, whatever share of the events has been reached."""
        self.run_until(condition, what, lambda: self.allow(self.committed() + 30))

    def programs_left_behind(self):
        """By handlers whose workers have ended."""

        def is_running(pid):
            with suppress(psutil.NoSuchProcess):
                return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE

        lines = self.littered.read_text().splitlines() if self.littered.exists() else []
        pairs = map(str.split, lines)
        return [
            program for worker, program in pairs if is_running(program) and not is_running(worker)
        ]

    def rows(self, query):
        with self.postgres.connect("chaos") as database:
            return database.execute(query).fetchall()

    def count(self, rows):
        return self.rows(f"SELECT count(*) FROM {rows}")[0][0]

    def committed(self):
        return self.rows("SELECT coalesce(sum(last), 0) FROM ledger_account")[0][0]

    def last_effect(self):
        query = "SELECT coalesce(max(id), 0) FROM ledger_effect WHERE \"group\" <> 'clock'"
        return self.rows(query)[0][0]

    def positions(self):
        """The number of pending entries, and whether any group has some left to read."""
        pending, behind = 0, False
        for key, expected in self.groups_by_key.items():
            with self.topology.holder_of(key).client() as client:
                try:
                    last = client.xinfo_stream(key)["last-generated-id"]
                    groups = client.xinfo_groups(key)
                except redis.ResponseError:
                    last, groups = None, []
            pending += sum(group["pending"] for group in groups)
            behind |= sum(group["last-delivered-id"] == last for group in groups) < expected
        return pending, behind

    def held_in_the_database(self):
        unsent = self.count("streams_app_outboxevent WHERE state < 4")
        return unsent + self.count("streams_app_failedevent WHERE state = 'waiting'")

    def backlog(self):
        """At most. It includes the entries that Redis keeps after they are done."""
        entries = sum(self.topology.holder_of(key).call("XLEN", key) for key in self.keys)
        return entries + self.held_in_the_database()

    def is_idle(self):
        """A tick of the schedule is on its way for a moment in each second."""
        for _ in range(5):
            if not self.held_in_the_database() and self.positions() == (0, False):
                return True
            self.run_for(0.15)
        return False
