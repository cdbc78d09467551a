"""Where a dispatcher's events come from: Redis, the key queues, or a test's list."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from streams_app.consumer.delivery import Delivery
from streams_app.consumer.outcome import Outcome
from streams_app.consumer.turns import Standings


class Demand(NamedTuple):
    events: int
    depth: int = 1
    """How many of one key a slot would soon get through."""
    load: Callable[[], Mapping[int, int]] = dict
    """The runs that each turn has already."""
    standings: Standings = Standings()


class Source:
    """This base has none."""

    busy_keys: Collection[bytes] = ()
    look_at = math.inf
    """When it may next have events, without having heard of any."""

    @property
    def is_behind(self) -> bool:
        """Whether it probably has more events that could be taken now."""
        return False

    def take(self, demand: Demand) -> Sequence[Delivery]:
        """Events that nothing earlier of their keys holds up but each other, oldest first.

        Each comes back to `done` or `take_back`.
        """
        return ()

    def done(self, outcome: Outcome) -> None:
        """It has committed."""

    def take_back(self, deliveries: Sequence[Delivery]) -> None:
        """These have no outcome. Any that are `done` are ignored."""

    def let_go(self) -> None:
        """Leave to other workers what cannot start here."""
