"""A locked file with the bytes in each of a folder's 256 shards, so that processes share one size limit.

Space is reserved before it is used, so a count can only be too high. Scanning the shard corrects it.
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
    """Lock the ledger, yield its counts and write them back. `count` rebuilds a missing or damaged file."""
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
    """Lock a file if it is free. The lock is released when the descriptor closes, or its process dies."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _with_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4, "little")
