import logging
import random
import time

from streams_app.core.text import hide_url_passwords, printable

logger = logging.getLogger("streams_app")

FIRST_WAIT = 0.1
LONGEST_WAIT = 5.0
REMIND_EVERY = 60.0


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return printable(hide_url_passwords(first_line or type(error).__name__))


class Outage:
    """Backs off while something keeps failing, and logs its start, its end and little between."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.error: BaseException | None = None
        self._wait = FIRST_WAIT
        self._logged_at = 0.0

    def failed(self, error: BaseException) -> float:
        """Return the seconds to wait before trying again."""
        if self.error is None or time.monotonic() - self._logged_at >= REMIND_EVERY:
            logger.warning("%s is waiting and will keep trying: %s", self.subject, describe(error))
            self._logged_at = time.monotonic()
        self._wait = FIRST_WAIT if self.error is None else min(self._wait * 2, LONGEST_WAIT)
        self.error = error
        return self._wait * random.uniform(0.7, 1.0)

    def ended(self) -> None:
        if self.error is not None:
            logger.info("%s is working again", self.subject)
            self.error = None
