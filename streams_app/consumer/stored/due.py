"""Choose among a group's due rows so that tenants and destinations take turns."""

from collections.abc import Iterable, Mapping
from itertools import chain, groupby

from streams_app.consumer.turns import ALL_TURNS, PER_TENANT, Standings, in_turn, tenant_of
from streams_app.core.declarations import Group
from streams_app.db import inbox
from streams_app.db.inbox import Due

_MOST_PASSED_OVER = 20
"""Those that have runs already are looked at too, but only so many of them."""
_SMALLEST_PAGE, _MOST_REMEMBERED = 4, 10_000


def fairest_first(rows: Iterable[Due], load: Mapping[int, int], standings: Standings) -> list[Due]:
    """Of the rows whose turns are failing, only the first goes before any others."""
    ranked = in_turn([(standings.turn_for(row.turn), row) for row in rows], load)
    last = [row for row in ranked if standings.turn_for(row.turn) != row.turn][1:]
    return sorted(ranked, key=set(last).__contains__)


class DueInTurns:
    """It skips through an index, so one tenant's backlog of any size costs one query."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._go_on_at: dict[range, int] = {}
        self._tenants_seen = 1

    def choose(self, count: int, load: Mapping[int, int], standings: Standings) -> list[Due]:
        most, rows = count + min(len(load), _MOST_PASSED_OVER), list[Due]()
        page = max(-(-count // self._tenants_seen) + 1, _SMALLEST_PAGE)
        tenants = self._scan(ALL_TURNS, PER_TENANT, most, page)
        self._tenants_seen = max(len(tenants), 1)
        for own in tenants:
            if own[-1].turn % PER_TENANT:  # Its page may have ended before its last destination.
                own = list(chain(*self._scan(_turns_of(own[0].turn), 1, most, page)))
            rows += own
        others = (self._select(range(n, n + 1), count) for n in standings.easily_missed())
        chosen = fairest_first(dict.fromkeys(chain(rows, *others)), load, standings)[:count]
        self._note_served(rows, set(chosen))
        return chosen

    def _select(self, turns: range, limit: int) -> list[Due]:
        stream, name = self.group.stored_as
        return inbox.select_due_by_turn(self.group.options.using, stream, name, turns, limit)

    def _scan(self, turns: range, step: int, most: int, page: int) -> list[list[Due]]:
        """The first rows of `most` tenants or destinations, after the last that was served."""
        found, start = list[list[Due]](), self._go_on_at.get(turns, turns.start)
        for left in (range(start, turns.stop), range(turns.start, start)):
            while left and len(found) < most:
                rows = self._select(left, page)
                found += [list(own) for _, own in groupby(rows, lambda row: row.turn // step)]
                if len(rows) < page:
                    break
                left = range((rows[-1].turn // step + 1) * step, left.stop)
        return found

    def _note_served(self, rows: list[Due], chosen: set[Due]) -> None:
        if len(self._go_on_at) > _MOST_REMEMBERED:
            self._go_on_at.clear()
        for row in filter(chosen.__contains__, rows):
            self._go_on_at[ALL_TURNS] = (own := _turns_of(row.turn)).stop
            self._go_on_at[own] = row.turn + 1


def _turns_of(turn: int) -> range:
    """All of its tenant's."""
    return range(tenant_of(turn) * PER_TENANT, (tenant_of(turn) + 1) * PER_TENANT)
