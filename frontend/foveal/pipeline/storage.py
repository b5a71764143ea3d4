"""Open `--store`, and count and log what every process notes of it."""

import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing

from foveal.errors import StartError, quoted
from foveal.runtime.metrics import Metrics
from foveal_shared.messages import Fault, StoreNote, StoreTraffic
from foveal_shared.store import Store
from foveal_shared.store.address import absolute_address, without_password

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 60


class StoreLog:
    """A kind of fault gets one line a minute, however many entries or requests meet it."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._logged: dict[Fault, float] = {}

    def hear(self, note: StoreNote) -> None:
        if isinstance(note, StoreTraffic):
            self._metrics.store_entries.labels(note.kind, note.direction).inc(note.entries)
            self._metrics.store_bytes.labels(note.kind, note.direction).inc(note.bytes)
            return
        self._metrics.store_faults.labels(note.fault).inc(note.count)
        if time.monotonic() - self._logged.get(note.fault, -math.inf) >= _QUIET_SECONDS:
            self._logged[note.fault] = time.monotonic()
            logger.warning("the store has a fault, and requests go on: %s", quoted(note.message, 300))


@asynccontextmanager
async def open_store(address: str, most_gb: float, log: StoreLog) -> AsyncIterator[Store]:
    """Raises `StartError` for a mistake. A Redis that is down gets a warning, and is used once it is up."""
    with ExitStack() as stack:
        try:
            store = stack.enter_context(closing(Store(absolute_address(address), most_gb, log.hear)))
            await store.check()
        except ValueError as error:
            raise StartError(
                f"--store {quoted(without_password(address), 200)} cannot be used: {error}"
            ) from error
        logger.info("the store is %s, of at most %g GiB", without_password(store.address), most_gb)
        yield store
