"""Carry out the scheduler's transfers, each in a task of its own. No step waits for the store.

Only the copies to and from the device take the runner's thread, between steps, and a piece at a time.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, TypeVar

from foveal_engine.scheduler.transfers import Fetch, Lookup, Save, Transfer, WriteRows
from foveal_engine.store.copier import Copier
from foveal_engine.store.naming import StoreKeys
from foveal_engine.worker.thread import RunnerThread
from foveal_shared.messages import StoreFault, Unit
from foveal_shared.store import Store

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PIECE_BYTES = 2**23
_MOST_UNWRITTEN_BYTES = 2**30
_TRANSFERS = 4  # at a time. Each holds a piece in memory, and some store threads must stay free for lookups.


class Connector:
    """`on_done` is awaited with each transfer that is done, however much of it succeeded."""

    def __init__(
        self,
        store: Store,
        keys: StoreKeys,
        copier: Copier,
        thread: RunnerThread,
        on_done: Callable[[Transfer], Coroutine[Any, Any, None]],
    ) -> None:
        self._store, self._keys, self._copier, self._thread = store, keys, copier, thread
        self._on_done = on_done
        self._tasks = asyncio.TaskGroup()
        self._copying = asyncio.Semaphore(_TRANSFERS)
        self._writing: dict[Unit, asyncio.Task[None]] = {}
        self._unwritten_bytes = 0

    async def run(self) -> None:
        """Transfers may be sent while this runs. It raises what `on_done` does."""
        async with self._tasks:
            with contextlib.suppress(ValueError):  # the frontend has reported a wrong address already
                await self._store.check()  # it clears away what the engine before this one left unfinished
            await asyncio.Event().wait()

    def send(self, transfers: Iterable[Transfer | WriteRows]) -> None:
        for transfer in transfers:
            if isinstance(transfer, Transfer):
                self._tasks.create_task(self._carry_out(transfer))
            elif self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
                self._store.note(StoreFault("refused", "a write was dropped: the store is 1 GiB behind"))
            elif transfer.unit not in self._writing:
                self._unwritten_bytes += self._copier.rows_bytes(transfer.unit)
                self._writing[transfer.unit] = self._tasks.create_task(
                    self._write_rows(transfer.unit, transfer.value)
                )

    async def flush(self, units: Iterable[Unit] | None = None) -> None:
        """Wait for the writes of these units, or of all."""
        wanted = self._writing if units is None else units
        if writes := [self._writing[unit] for unit in wanted if unit in self._writing]:
            await asyncio.wait(writes)

    async def _carry_out(self, transfer: Transfer) -> None:
        try:
            match transfer:
                case Lookup():
                    await self._look_up(transfer)
                case Fetch():
                    async with self._copying:
                        await self._fetch_blocks(transfer)
                        await self._fetch_state(transfer)
                        await self._fetch_units(transfer)
                case Save():
                    await self._save(transfer)
        except Exception:  # a device that is out of memory; one that is lost fails the next step
            logger.exception("entries could not be copied, and are computed instead")
            if isinstance(transfer, Fetch):
                transfer.lost = transfer.units
        await self._on_done(transfer)

    async def _look_up(self, lookup: Lookup) -> None:
        blocks = self._keys.of_blocks(lookup.request, lookup.blocks)
        units = self._keys.of_units(lookup.request.units)
        snapshots = self._keys.of_snapshots(lookup.request, lookup.snapshots)
        found = await self._store.touch([*blocks, *snapshots, *units])
        lookup.has_snapshots = {place for key, place in snapshots.items() if key in found}
        lookup.has_blocks = {block for key, block in blocks.items() if key in found}
        lookup.has_units = {unit for key, unit in units.items() if key in found}

    async def _fetch_blocks(self, fetch: Fetch) -> None:
        for piece in _pieces(fetch, fetch.blocks, self._copier.block_bytes()):
            keyed = self._keys.of_blocks(fetch.request, piece)
            sizes = {key: self._copier.block_bytes(block.whole) for key, block in keyed.items()}
            found = await self._store.read("block", sizes)
            bodies = [found[key] for key in takewhile(found.__contains__, keyed)]
            if fetch.cancelled or not bodies:
                return
            await self._thread.call(self._copier.fill, fetch.request.tables, piece, bodies)
            fetch.filled += len(bodies)
            if len(bodies) < len(piece):
                return

    async def _fetch_state(self, fetch: Fetch) -> None:
        if fetch.slot is None or fetch.filled < len(fetch.blocks):
            return
        (key,) = self._keys.of_snapshots(fetch.request, [fetch.blocks[-1].number + 1])
        found = await self._store.read("state", {key: self._copier.state_bytes})
        if found and not fetch.cancelled:
            await self._thread.call(self._copier.fill_state, fetch.slot, found[key])
            fetch.has_state = True

    async def _fetch_units(self, fetch: Fetch) -> None:
        """Read the units' rows, except of those that lie within the filled blocks."""
        after = set(fetch.request.units_from(fetch.position))
        units = [unit for unit in fetch.units if unit in after]
        for piece in _pieces(fetch, units, max(map(self._copier.rows_bytes, units), default=1)):
            keyed = self._keys.of_units(piece)
            sizes = {key: self._copier.rows_bytes(unit) for key, unit in keyed.items()}
            found = await self._store.read("rows", sizes)
            fetch.lost += [unit for key, unit in keyed.items() if key not in found]
            fetch.rows += await self._thread.call(self._copier.rows, {keyed[k]: found[k] for k in found})

    async def _save(self, save: Save) -> None:
        request = save.request
        async with self._copying:
            await self._save_snapshots(save)
            await self._save_blocks(save)
        await self.flush(request.units)
        units = self._keys.of_units(request.units)
        save.has_units = {units[key] for key in await self._store.touch(list(units))}

    async def _save_snapshots(self, save: Save) -> None:
        """The one that another server waits for goes last, so that the others cannot evict it."""
        slots = save.snapshots or {}
        keyed = self._keys.of_snapshots(save.request, sorted(slots))
        there = await self._store.touch(list(keyed))
        for key, place in keyed.items():
            if key not in there and not save.cancelled:
                body = await self._thread.call(self._copier.state, slots[place])
                await self._store.write("state", {key: body})

    async def _save_blocks(self, save: Save) -> None:
        keyed = self._keys.of_blocks(save.request, save.blocks)
        there = await self._store.touch(list(keyed))
        for keys in _pieces(save, [key for key in keyed if key not in there], self._copier.block_bytes()):
            bodies = await self._thread.call(
                self._copier.blocks, save.request.tables, [keyed[k] for k in keys]
            )
            if not await self._store.write("block", dict(zip(keys, bodies, strict=True))):
                break
        snapshots = self._keys.of_snapshots(save.request, save.snapshots or ())
        there = await self._store.touch([*keyed, *snapshots])  # the last may have evicted the first
        save.has_snapshots = {place for key, place in snapshots.items() if key in there}
        save.saved = len(list(takewhile(there.__contains__, keyed)))

    async def _write_rows(self, unit: Unit, value: Any) -> None:
        try:
            body = await self._thread.call(self._copier.body_of, unit, value)
            await self._store.write("rows", dict.fromkeys(self._keys.of_units([unit]), body))
        except Exception:
            logger.exception("a unit's rows could not be copied for the store")
        finally:
            self._unwritten_bytes -= self._copier.rows_bytes(unit)
            del self._writing[unit]


def _pieces(transfer: Transfer, entries: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """Split entries of up to `size` bytes into pieces, and stop when the transfer is cancelled."""
    count = max(_PIECE_BYTES // size, 1)
    for start in range(0, len(entries), count):
        if transfer.cancelled:
            return
        yield entries[start : start + count]
