"""How processes share a folder's bound: a locked file with the bytes of each of its 256 shards.

Room is booked before it is taken, so a count can only err upwards. Looking at its shard puts it right.
"""

import contextlib
import fcntl
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from foveal_shared.store.medium import Refused

SHARDS = range(256)

_COUNTS = struct.Struct(f"<{len(SHARDS)}Q")
_LOCK_SECONDS, POLL_SECONDS = 2, 0.001


@contextlib.contextmanager
def locked_counts(path: Path, count: Callable[[int], int]) -> Iterator[list[int]]:
    """They are written back at the end. `count` counts a shard anew, if the file is absent or damaged."""
    ledger = open_privately(path, os.O_RDWR | os.O_CREAT)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not try_to_lock(ledger):
            if time.monotonic() > deadline:
                raise Refused(f"another writer has held its ledger for {_LOCK_SECONDS} s")
            time.sleep(POLL_SECONDS)
        data = os.pread(ledger, _COUNTS.size + 4, 0)
        is_whole = len(data) > _COUNTS.size and data == _with_checksum(data[: _COUNTS.size])
        counts = list(_COUNTS.unpack_from(data) if is_whole else map(count, SHARDS))
        yield counts
        os.pwrite(ledger, _with_checksum(_COUNTS.pack(*counts)), 0)
    finally:
        os.close(ledger)


def open_privately(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def try_to_lock(descriptor: int) -> bool:
    """The lock ends with the descriptor, and so with its process."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _with_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4, "little")
