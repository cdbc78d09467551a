"""Redis stream entries and their IDs."""

from typing import NamedTuple

Fields = list[bytes]
"""Names and values in turn, as Redis returns them."""

IDS_PER_MILLISECOND = 1_000_000
_LARGEST_POSITION = 2**63 - 1
_LAST_MILLISECOND = 253_402_300_799_000  # The end of the year 9999, and of `datetime`.


class Entry(NamedTuple):
    partition: int
    id: str
    fields: Fields


def id_order(entry_id: str) -> tuple[int, int]:
    milliseconds, _, sequence = entry_id.partition("-")
    return int(milliseconds), int(sequence or 0)


def id_instant(entry_id: str) -> int:
    return min(id_order(entry_id)[0], _LAST_MILLISECOND) * 1000


def to_position(entry_id: str) -> int:
    """Pack an ID into one sortable integer. It is exact for every ID that the relay writes."""
    milliseconds, sequence = id_order(entry_id)
    packed = milliseconds * IDS_PER_MILLISECOND + min(sequence, IDS_PER_MILLISECOND - 1)
    return min(packed, _LARGEST_POSITION)


def to_entry_id(position: int) -> str:
    milliseconds, sequence = divmod(position, IDS_PER_MILLISECOND)
    return f"{milliseconds}-{sequence}"


def position_at(instant: int) -> int:
    return max(instant, 0) // 1000 * IDS_PER_MILLISECOND


def position_instant(position: int) -> int:
    return position // IDS_PER_MILLISECOND * 1000
