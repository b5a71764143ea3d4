"""The content hashes that identify an item, a unit and a KV block."""

import hashlib
import os
import time
from typing import NewType

ItemKey = NewType("ItemKey", bytes)
UnitKey = NewType("UnitKey", bytes)
BlockKey = NewType("BlockKey", bytes)

_SETTLED_SECONDS = 2  # file times are coarse, so a newer file could change again and keep its times


def digest(*parts: bytes | memoryview) -> bytes:
    """SHA-256 over the parts. Each is prefixed with its length, so moving a boundary changes the hash."""
    state = hashlib.sha256()
    for part in parts:
        state.update(memoryview(part).nbytes.to_bytes(8, "little"))
        state.update(part)
    return state.digest()


def file_status(stat: os.stat_result) -> bytes | None:
    """A hash of a file's metadata that any copy or edit changes, or `None` if the file is too new to tell."""
    if time.time() - stat.st_ctime < _SETTLED_SECONDS:
        return None
    return digest(repr((stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
