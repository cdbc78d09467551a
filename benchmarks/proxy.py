"""A network's delay on loopback: `proxy.py PORT TARGET-PORT SECONDS`.

Requests are held back and replies are not, so each round trip takes that much longer. Requests that
are sent together also arrive together.
"""

import select
import socket
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tools.processes import HOST, Server

ROOT = Path(__file__).resolve().parent.parent
_FORWARDING = 0.00012
"""What passing data on and waking up take anyway. The report has the delay that results."""


class Proxy(Server):
    def __init__(self, target: int, seconds: float) -> None:
        super().__init__()
        self.arguments = (target, seconds - _FORWARDING)

    def command(self) -> Sequence[object]:
        return [
            "env",
            f"PYTHONPATH={ROOT}",
            sys.executable,
            "-m",
            __name__,
            self.port,
            *self.arguments,
        ]

    def answers(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


def serve(port: int, target: int, seconds: float) -> None:
    listener = socket.create_server((HOST, port))
    other_end: dict[socket.socket, socket.socket] = {}
    clients: set[socket.socket] = set()
    held: deque[tuple[float, socket.socket, bytes]] = deque()
    while True:
        wait = max(held[0][0] - time.monotonic(), 0) if held else None
        for ready in select.select([listener, *other_end], [], [], wait)[0]:
            if ready is listener:
                pair = (listener.accept()[0], socket.create_connection((HOST, target)))
                for end in pair:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                other_end |= {pair[0]: pair[1], pair[1]: pair[0]}
                clients.add(pair[0])
            elif ready in other_end:
                data = b""
                with suppress(OSError):
                    data = ready.recv(1 << 20)
                if not data:
                    for end in (other := other_end.pop(ready), other_end.pop(other)):
                        end.close()
                elif ready in clients:
                    held.append((time.monotonic() + seconds, other_end[ready], data))
                else:
                    with suppress(OSError):
                        other_end[ready].sendall(data)
        while held and held[0][0] <= time.monotonic():
            _, end, data = held.popleft()
            with suppress(OSError):
                end.sendall(data)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
