"""Calling other people's functions."""

import threading

from streams_app.errors import Abandoned


def noop(*arguments: object) -> None:
    """For a callback that has nothing to do."""


def reraise_interruption(error: BaseException) -> None:
    """Whatever else user code raises, even `SystemExit`, is only the failure of its event.

    Ctrl-C reaches only the main thread, and so do pytest's `fail`, `skip` and time limits.
    """
    if isinstance(error, Abandoned):
        raise error
    if threading.current_thread() is threading.main_thread():
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if kinds & {"KeyboardInterrupt", "OutcomeException"}:
            raise error
