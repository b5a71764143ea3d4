"""Content keys: what names an item, a unit and a KV block."""

import hashlib
from typing import NewType

ItemKey = NewType("ItemKey", bytes)
UnitKey = NewType("UnitKey", bytes)
BlockKey = NewType("BlockKey", bytes)


def digest(*parts: bytes | memoryview) -> bytes:
    """SHA-256 over the parts. Each is hashed behind its length, so moving a boundary changes the key."""
    state = hashlib.sha256()
    for part in parts:
        state.update(memoryview(part).nbytes.to_bytes(8, "little"))
        state.update(part)
    return state.digest()
