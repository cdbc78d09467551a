"""Indexes hold hashes, not text: they are small, and exact under any collation.

These values are stored, so changing a function here needs a data migration.
"""

import struct
import zlib
from hashlib import blake2b

UNPARTITIONED = -1
# Every event takes four of these hashes, and copying a state is quicker than making one.
_fresh_state = blake2b(digest_size=8).copy
_to_int = struct.Struct(">q").unpack


def hash64(text: str) -> int:
    state = _fresh_state()
    state.update(text.encode())
    return _to_int(state.digest())[0]


def hash128(content: bytes) -> str:
    return blake2b(content, digest_size=16).hexdigest()


def partition_of(key: str, partitions: int) -> int:
    return UNPARTITIONED if partitions == 1 else zlib.crc32(key.encode()) % partitions


def partition_numbers(partitions: int) -> list[int]:
    return [UNPARTITIONED] if partitions == 1 else list(range(partitions))
