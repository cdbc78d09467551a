"""Whether a debugger is holding this process up, so that no time limit may run."""

import sys

from streams_app.core.threads import stacks


def may_suspend_all() -> bool:
    """The debuggers of VS Code and PyCharm stop every thread, the watchdog's too."""
    return "pydevd" in sys.modules


def is_waiting() -> bool:
    """pdb, ipdb and their like wait in the thread that they have stopped, inside `bdb`."""
    if (bdb := sys.modules.get("bdb")) is None:
        return may_suspend_all()
    frames = (frame for stack in stacks().values() for frame in stack)
    return may_suspend_all() or any(frame.f_globals is vars(bdb) for frame in frames)
