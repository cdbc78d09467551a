"""Start a process that shares nothing open with this one."""

import os
import signal
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress

from django.db import connections

from streams_app.core.outages import current_traceback
from streams_app.db.connections import close
from streams_app.runtime.signals import STOP_SIGNALS
from streams_app.runtime.watchdog import try_briefly


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def fork(main: Callable[[], int]) -> int:
    """Return the process ID. `main` starts with stop signals blocked, and gives the exit code."""
    for connection in connections.all(initialized_only=True):
        close(connection)
        if connection.settings_dict["OPTIONS"].get("pool"):
            connection.close_pool()  # type: ignore[attr-defined]
    flush_output()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if pid := os.fork():
            return pid
        code = 1
        # What the parent owns, such as a TemporaryDirectory, is not this process's to clean up.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False
        try:
            code = main()
        except BaseException:
            print(current_traceback(), file=sys.stderr)
        finally:
            try_briefly(flush_output)
            os._exit(code)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def exit_code(pid: int) -> int | None:
    """None while it runs, and minus the signal's number if it was killed."""
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None
