"""Private server processes on loopback, for the demo, the tests and the benchmark."""

import atexit
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from glob import glob
from pathlib import Path
from random import SystemRandom
from typing import Any, Self, TypeVar

T = TypeVar("T")
HOST = "127.0.0.1"
_FOLDERS = (
    "/usr/lib/postgresql/*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/usr/sbin",
)
_reservations = ExitStack()
atexit.register(_reservations.close)


def program(name: str) -> str:
    folders = [folder for pattern in _FOLDERS for folder in sorted(glob(pattern), reverse=True)]
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *folders]))
    if found is None:
        raise FileNotFoundError(f"{name} is not installed. tools/ensure.sh can install it.")
    return os.path.abspath(found)


def children_of(pid: int) -> list[int]:
    found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True)
    return [int(child) for child in found.stdout.split()]


def free_port() -> int:
    """A port that no other call, in any process, returns while this process lives.

    A server binds its port later, and lets go of it while it restarts. So the UDP port of the
    same number is held as a reservation, and the number is below any that clients are given.
    """
    while True:
        port = SystemRandom().randrange(10_000, 16_000)
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind((HOST, port))
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            reservation.close()
        else:
            _reservations.enter_context(reservation)
            return port


def wait_for(condition: Callable[[], T], what: object = "a condition", seconds: float = 30) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds:g} s for {what() if callable(what) else what}")
        time.sleep(0.02)
    return result


class Service:
    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def start(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class Server(Service):
    stop_signal = signal.SIGKILL
    refuses_root = False

    def __init__(self) -> None:
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="streams-"))
        self.log = self.folder / "log"
        self.process: subprocess.Popen[bytes] | None = None
        self._identity: dict[str, Any] = {}
        if self.refuses_root and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def command(self) -> Sequence[object]:
        raise NotImplementedError

    def answers(self) -> bool:
        raise NotImplementedError

    def spawn(self, command: Sequence[object]) -> "subprocess.Popen[bytes]":
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [str(part) for part in command],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # Ctrl-C reaches the owner, which stops things in order.
                **self._identity,
            )

    def run(self, *command: object) -> None:
        if self.spawn(command).wait():
            raise RuntimeError(f"{command[0]} failed:\n{self.log.read_text()}")

    def start(self) -> None:
        process = self.process = self.spawn(self.command())
        wait_for(lambda: process.poll() is not None or self.answers(), self.log.read_text, 60)
        if process.poll() is not None:
            raise RuntimeError(f"{type(self).__name__} exited:\n{self.log.read_text()}")

    def stop(self) -> None:
        if self.process is not None:
            self.process.send_signal(self.stop_signal)
            self.process.wait()
            self.process = None

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)
