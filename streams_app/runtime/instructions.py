from streams_app.core.declarations import Group, Handler
from streams_app.core.hashing import partition_numbers
from streams_app.db import catalog


class Instructions:
    """What the catalog asks of this process's consumers, read once for all of them."""

    def __init__(self) -> None:
        self._partitions: dict[str, list[int]] = {}
        self._paused: set[tuple[str, str]] = set()
        self._failing: set[int] = set()

    def refresh(self) -> None:
        self._partitions = catalog.partitions_by_stream()
        paused = catalog.group_records().filter(paused=True)
        self._paused = set(paused.values_list("stream", "name"))
        states = catalog.handler_states().values_list("identity", "failed_keys")
        self._failing = {identity for identity, failed_keys in states if failed_keys}

    def partitions(self, group: Group) -> list[int]:
        return self._partitions.get(group.stream.name) or partition_numbers(group.stream.partitions)

    def is_paused(self, group: Group) -> bool:
        return group.stored_as in self._paused

    def has_failures(self, group: Group, handler: Handler) -> bool:
        """Whether any worker has seen it fail since its last success."""
        return bool(self._failing) and group.handler_identity(handler) in self._failing
