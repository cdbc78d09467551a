"""Indexes hold hashes, not text: they are small, and exact under any collation.

These values are stored, so changing a function here needs a data migration.
"""

import zlib
from hashlib import blake2b

UNPARTITIONED = -1


def hash64(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)


def hash128(content: bytes) -> str:
    return blake2b(content, digest_size=16).hexdigest()


def partition_of(key: str, partitions: int) -> int:
    return UNPARTITIONED if partitions == 1 else zlib.crc32(key.encode()) % partitions


def partition_numbers(partitions: int) -> list[int]:
    return [UNPARTITIONED] if partitions == 1 else list(range(partitions))
