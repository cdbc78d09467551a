"""Where a round's events come from: Redis, the key queue, or a list."""

from collections.abc import Collection, Sequence

from streams_app.consumer.delivery import Delivery, Run
from streams_app.consumer.outcome import Outcome


class Source:
    """This base is a fixed list that nobody else can take, as the test helpers and admin have."""

    busy_keys: Collection[bytes] = ()

    def __init__(self, deliveries: Sequence[Delivery] = ()) -> None:
        self._given = deliveries

    def read(self) -> None:
        """Begin a round, and take more events if there is room."""

    def in_order(self) -> Sequence[Delivery]:
        """Those that no earlier event of their key holds up, oldest first."""
        return self._given

    def start(self, run: Run) -> bool:
        """Give a run to its handler, or refuse and so end the round."""
        return True

    def checkpoint_is_due(self) -> bool:
        return False

    def checkpoint(self) -> None:
        """Acknowledge what is done so far."""

    def done(self, outcome: Outcome) -> None:
        """It has committed."""

    def end_round(self) -> None:
        """Acknowledge what is done, and let go of what would otherwise wait too long."""
