"""Cut work into pieces that are bounded in bytes as well as in number."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
MIB = 1024 * 1024
CHUNK = 500


def in_chunks(items: Sequence[T], size: int = CHUNK) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def bounded(
    items: Iterable[T], size_of: Callable[[T], int], *, most_items: int, most_bytes: int
) -> Iterator[list[T]]:
    """An item that is too large by itself gets a chunk of its own."""
    chunk: list[T] = []
    used = 0
    for item in items:
        size = size_of(item)
        if chunk and (len(chunk) == most_items or used + size > most_bytes):
            yield chunk
            chunk, used = [], 0
        chunk.append(item)
        used += size
    if chunk:
        yield chunk
