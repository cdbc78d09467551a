from collections.abc import Sequence
from dataclasses import dataclass

from streams_app.core.declarations import Group, Handler

DEFAULT_CONNECTIONS = 10
RESERVED_CONNECTIONS = 2
"""One for the heartbeats and one for the relay, which handlers therefore cannot starve."""


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    groups: Sequence[Group] = ()
    name: str | None = None
    threads: int = 1
    processes: int = 1
    connections: int | None = None
    relay: bool = True
    burst: bool = False
    first: bool = True
    """The first worker of a command checks the set-up, and insists on its `name`."""
    isolated: bool = False
    """Run the suspects that are due, and then end."""

    @property
    def handler_connections(self) -> int:
        total = self.connections or max(DEFAULT_CONNECTIONS, self.threads + 4)
        return total - RESERVED_CONNECTIONS

    def concurrency_of(self, group: Group) -> int:
        return group.options.concurrency or self.threads

    @property
    def handlers(self) -> list[Handler]:
        return [handler for group in self.groups for handler in group.handlers]
