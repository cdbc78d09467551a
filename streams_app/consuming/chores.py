"""Work that a thread puts off until it is waiting for PostgreSQL to write a receipt.

The connection is busy then, so a chore must not use the database. All chores are done before a
handler starts, and before the round ends.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Chore = Callable[[], object]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.deferring = False
        self.owed: deque[Chore] = deque()


_thread = _Thread()


@contextmanager
def deferred(*, wanted: bool) -> Iterator[None]:
    _thread.deferring = wanted
    try:
        yield
    finally:
        _thread.deferring = False
        catch_up()


def do_soon(chore: Chore) -> None:
    if _thread.deferring:
        _thread.owed.append(chore)
    else:
        chore()


def owed() -> bool:
    return bool(_thread.owed)


def catch_up() -> None:
    while _thread.owed:
        _thread.owed.popleft()()
