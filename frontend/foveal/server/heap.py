"""Give the memory of large bodies back to the system. Cycles and glibc's heap would both keep it."""

import asyncio
import gc

from foveal_shared.memory import trim_heap

_LEAST_BYTES = 2**25
_DELAY_SECONDS = 0.5

_freed = 0


def note_freed(size: int) -> None:
    global _freed
    if _freed < _LEAST_BYTES <= _freed + size:
        asyncio.get_running_loop().call_later(_DELAY_SECONDS, _give_back)
    _freed += size


def _give_back() -> None:
    global _freed
    _freed = 0
    gc.collect()  # the start-up's objects are frozen, so this is short
    asyncio.get_running_loop().run_in_executor(None, trim_heap)
