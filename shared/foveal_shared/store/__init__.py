"""The store that engines and frontends share, with an async interface that never blocks, hangs or raises.

A failure is a miss or a skipped write, and is reported to `on_note`.
"""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from foveal_shared.messages import EntryKind, StoreFault, StoreNote, StoreTraffic
from foveal_shared.store.address import open_medium
from foveal_shared.store.entry import Body, Damaged, OtherVersion, body_of, header_of
from foveal_shared.store.medium import Refused, ServerRecords

T = TypeVar("T")

# A call's timeout is a base time, plus some for each key and each byte.
READ_SECONDS, WRITE_SECONDS = 2.0, 5.0
_KEY_SECONDS, _BYTE_SECONDS = 0.005, 1e-7
_RETRY_SECONDS = 0.5
_READERS, _WRITERS = 8, 2


class Store:
    """After a call fails or times out, all calls fail at once until a background check succeeds."""

    def __init__(self, address: str, max_gb: float, on_note: Callable[[StoreNote], None]) -> None:
        """Raises `ValueError` for a bad address. `on_note` is called on the event loop."""
        self.address, self.note, self._loop = address, on_note, asyncio.get_running_loop()
        self._medium = open_medium(address, int(max_gb * 2**30), self._note_unfinished)
        self._readers, self._writers = asyncio.Semaphore(_READERS), asyncio.Semaphore(_WRITERS)
        self._outage: str | None = None
        self._reconnecting: asyncio.Task[None] | None = None

    async def check(self) -> None:
        """Raise `ValueError` if the address is wrong. An unreachable store is no error: it may come back."""

        def address_error() -> ValueError | None:
            try:
                self._medium.check()
            except ValueError as error:
                return error
            return None

        if error := await self._call(self._writers, WRITE_SECONDS, address_error):
            raise error

    def close(self) -> None:
        if self._reconnecting:
            self._reconnecting.cancel()
        self._medium.close()

    async def touch(self, keys: Sequence[bytes]) -> set[bytes]:
        """Return the keys that exist, and mark them as recently used."""
        if not keys:
            return set()
        seconds = _timeout(READ_SECONDS, len(keys))
        found = await self._call(self._readers, seconds, partial(self._medium.touch, keys))
        return {key for key, is_there in zip(keys, found or (), strict=False) if is_there}

    async def read(self, kind: EntryKind, sizes: Mapping[bytes, int | None]) -> dict[bytes, memoryview]:
        """Read the entries that exist, and delete damaged ones. `sizes` has their expected sizes, or None."""
        if not sizes:
            return {}
        seconds = _timeout(READ_SECONDS, len(sizes), sum(size or 0 for size in sizes.values()))
        if (found := await self._call(self._readers, seconds, partial(self._read, sizes))) is None:
            return {}
        bodies, problems = found
        for key, problem in problems.items():
            self.note(StoreFault("damaged", f"the {kind} entry {key.hex()} {problem}"))
        if bodies:
            self.note(StoreTraffic(kind, "read", len(bodies), sum(map(len, bodies.values()))))
        return bodies

    async def write(self, kind: EntryKind, bodies: Mapping[bytes, Body], replaces: bool = False) -> bool:
        """Write the entries, and return whether all succeeded. Each body is a flat buffer of bytes."""

        def write() -> bool:
            for key, body in bodies.items():
                self._medium.write(key, header_of(key, body), body, replaces)
            return True

        if not bodies:
            return True
        size = sum(map(len, bodies.values()))
        if written := await self._call(self._writers, _timeout(WRITE_SECONDS, len(bodies), size), write):
            self.note(StoreTraffic(kind, "write", len(bodies), size))
        return bool(written)

    async def heartbeat(self, server: str, record: bytes, expired: Sequence[str]) -> ServerRecords | None:
        """Write this server's record and read all. It skips the queue: a late record makes others wait."""
        if self._outage is not None:
            return None
        call = partial(self._medium.heartbeat, server, record, expired)
        return await self._call(asyncio.Semaphore(), READ_SECONDS, call)

    async def delete(self, key: bytes) -> bool:
        def delete() -> bool:
            self._medium.delete(key)
            return True

        return bool(await self._call(self._writers, WRITE_SECONDS, delete))

    def _read(self, sizes: Mapping[bytes, int | None]) -> tuple[dict[bytes, memoryview], dict[bytes, str]]:
        bodies, problems = {}, {}
        for (key, size), entry in zip(sizes.items(), self._medium.read(list(sizes)), strict=True):
            if entry is None:
                continue
            try:
                body = body_of(key, entry)
                if size not in (None, len(body)):
                    raise Damaged(f"holds {len(body)} bytes, not {size}")
                bodies[key] = body
            except Damaged as error:
                problems[key] = str(error)
                if not isinstance(error, OtherVersion):
                    with contextlib.suppress(Refused):
                        self._medium.delete(key)
        return bodies, problems

    async def _call(self, threads: asyncio.Semaphore, seconds: float, work: Callable[[], T]) -> T | None:
        async with threads:  # time in this queue does not count against the timeout
            try:
                if self._outage is None:
                    return await _on_a_thread(work, seconds)
            except Refused as error:
                self.note(StoreFault("refused", f"a write was refused: {error}"))
                return None
            except Exception as error:
                if self._outage is None:
                    self._outage = str(error) or repr(error)
                    self._reconnecting = asyncio.create_task(self._reconnect())
        self.note(StoreFault("unreachable", f"it cannot be reached: {self._outage}"))
        return None

    async def _reconnect(self) -> None:
        while self._outage is not None:
            await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(Exception):
                await _on_a_thread(self._medium.check, None)
                self._outage = None

    def _note_unfinished(self, count: int) -> None:
        message = "a process died during a write, and its unfinished file was deleted"
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.note, StoreFault("unfinished", message, count))


def _timeout(seconds: float, keys: int, size: int = 0) -> float:
    return seconds + keys * _KEY_SECONDS + size * _BYTE_SECONDS


async def _on_a_thread(work: Callable[[], T], seconds: float | None) -> T:
    """Run `work` on a new daemon thread, so that a frozen store blocks neither later calls nor the exit."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(ended.set)

    threading.Thread(target=run, name="store", daemon=True).start()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await ended.wait()
    if not outcome.done():  # the timeout may have fired only because the loop itself was blocked
        raise TimeoutError(f"no answer came in {seconds:.1f} s")
    return outcome.result()
