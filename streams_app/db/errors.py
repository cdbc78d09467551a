"""What a database error means."""

from django.db import DatabaseError, InterfaceError

from streams_app.core.outages import describe
from streams_app.db.dialects import DIALECTS
from streams_app.errors import Refused

DATABASE_ERRORS = (DatabaseError, InterfaceError)


def is_lock_error(error: BaseException) -> bool:
    return any(dialect.is_lock_error(error) for dialect in DIALECTS.values())


def must_run_again(error: BaseException | None) -> bool:
    """Also if user code has wrapped the error in one of its own."""
    for _ in range(10):
        if error is None:
            break
        if any(dialect.must_run_again(error) for dialect in DIALECTS.values()):
            return True
        error = error.__cause__ or error.__context__
    return False


def refuse_if_setup_error(error: BaseException) -> None:
    """Waiting would not mend a missing grant or table, so it must not pass for an outage."""
    if any(dialect.is_setup_error(error) for dialect in DIALECTS.values()):
        raise Refused(
            f"The database refuses a statement: {describe(error).rstrip('.')}. Run `manage.py "
            "migrate`, and grant this user SELECT, INSERT, UPDATE and DELETE on the streams_app "
            "tables."
        ) from error
