"""Tenants take turns, and within a tenant its destinations do.

A turn is one number, with the tenant in its high bits, so that an index keeps them together.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from streams_app.core.hashing import hash64

T = TypeVar("T")
PER_TENANT = 2**31
ALL_TURNS = range(PER_TENANT**2)
_FAILING = ALL_TURNS.stop
_MOST_FAILING, _MOST_RECENT = 100_000, 8


def turn_of(tenant: str, destination: str) -> int:
    """0 with neither."""
    return _number(tenant) * PER_TENANT + _number(destination)


def _number(name: str) -> int:
    return hash64(name) % (PER_TENANT - 1) + 1 if name else 0


def tenant_of(turn: int) -> int:
    return turn // PER_TENANT


class Turns:
    """Of those that wait, the next has the fewest running, and has waited longest with so few."""

    def __init__(self) -> None:
        self._running: dict[int, int] = {}
        self._waiting: dict[int, OrderedDict[int, None]] = {}
        """By how many they have running."""

    def __bool__(self) -> bool:
        return bool(self._running or self._waiting)

    def first(self) -> int | None:
        return next(iter(self._waiting[min(self._waiting)])) if self._waiting else None

    def join(self, name: int) -> None:
        """One that is waiting keeps its place."""
        running = self._running.get(name, 0)
        if running not in self._waiting:
            self._waiting[running] = OrderedDict()
        self._waiting[running][name] = None

    def leave(self, name: int) -> bool:
        """Return whether it was waiting."""
        running = self._running.get(name, 0)
        if (level := self._waiting.get(running)) is None or name not in level:
            return False
        del level[name]
        if not level:
            del self._waiting[running]
        return True

    def count(self, name: int, more_running: int) -> None:
        was_waiting = self.leave(name)
        if running := self._running.pop(name, 0) + more_running:
            self._running[name] = running
        if was_waiting:
            self.join(name)


class Standings:
    """Those whose last call failed share one turn. So hundreds of dead ones count as one."""

    def __init__(self) -> None:
        self._failing: set[int] = set()
        self._recent: dict[int, None] = {}

    def turn_for(self, turn: int) -> int:
        return _FAILING if turn in self._failing else turn

    def note(self, turn: int, *, has_failed: bool | None) -> None:
        """None if its event has not run."""
        if has_failed and turn:
            if len(self._failing) > _MOST_FAILING:
                self._failing.clear()
            self._failing.add(turn)
        elif has_failed is False:
            self._failing.discard(turn)
        self._recent.pop(turn, None)
        if self._failing and turn not in self._failing:
            self._recent[turn] = None
            if len(self._recent) > _MOST_RECENT:
                del self._recent[next(iter(self._recent))]

    def easily_missed(self) -> list[int]:
        """A few that have had events lately, and would be lost among the failing ones."""
        return list(self._recent) if self._failing else []


def in_turn(waiting: Iterable[tuple[int, T]], load: Mapping[int, int]) -> list[T]:
    """In the order in which free slots would take them, given how many each turn has already."""
    of_turn, of_tenant = Counter(load), Counter[int]()
    for turn, count in load.items():
        of_tenant[tenant_of(turn)] += count

    def rank(counts: Counter[int], name: int) -> int:
        counts[name] += 1
        return counts[name]

    by_turn = sorted(waiting, key=lambda pair: rank(of_turn, pair[0]))
    return [item for _, item in sorted(by_turn, key=lambda p: rank(of_tenant, tenant_of(p[0])))]
