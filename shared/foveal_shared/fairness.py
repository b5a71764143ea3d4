"""Share a few slots among API keys, and among one key's requests, whatever each has queued."""

import asyncio
import contextlib
import heapq
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from itertools import count
from typing import TypeVar

from foveal_shared.client import current_client

T = TypeVar("T")


@dataclass
class _Line:
    """One key's jobs, by the time at which each would end if all its requests advanced at one rate."""

    jobs: list[tuple[float, int, asyncio.Future[None]]] = field(default_factory=list)
    ends: dict[Hashable, float] = field(default_factory=dict)  # by request
    clock: float = 0


class FairSlots:
    """A lone client may use all. A key that holds none need not wait for another's long job to end: it gets
    one of as many spare slots again.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._held: Counter[bytes] = Counter()
        self._lines: dict[bytes, _Line] = {}  # the key that was served last is last
        self._arrivals = count()

    @contextlib.asynccontextmanager
    async def hold(self, cost: float = 1) -> AsyncIterator[None]:
        release = await self.acquire(cost)
        try:
            yield
        finally:
            release()

    async def acquire(self, cost: float = 1) -> Callable[[], None]:
        """Returns what gives the slot back. Within a key, a job of less `cost` goes sooner."""
        owner, request = current_client.get()
        line, turn = self._lines.setdefault(owner, _Line()), asyncio.get_running_loop().create_future()
        line.ends[request] = max(line.ends.get(request, 0), line.clock) + cost
        heapq.heappush(line.jobs, (line.ends[request], next(self._arrivals), turn))

        def release() -> None:
            self._held -= Counter([owner])
            self._hand_out()

        self._hand_out()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled():
                release()
            raise
        return release

    def _hand_out(self) -> None:
        while self._lines:
            owner = min(self._lines, key=self._held.__getitem__)
            if self._held.total() >= self._size * (1 if self._held[owner] else 2):
                return
            line = self._lines.pop(owner)
            end, _, turn = heapq.heappop(line.jobs)
            if line.jobs:
                line.clock += max(end - line.clock, 0) / (len(line.jobs) + 1)
                line.ends = {request: own for request, own in line.ends.items() if own > line.clock}
                self._lines[owner] = line
            if not turn.cancelled():
                self._held[owner] += 1
                turn.set_result(None)


class FairThreads:
    """For work that would hold up an event loop."""

    def __init__(self, size: int, name: str) -> None:
        self._slots, self._threads = FairSlots(size), ThreadPoolExecutor(2 * size, name)

    async def run(self, function: Callable[..., T], *arguments: object, cost: float = 1) -> T:
        """A thread cannot be stopped, so its slot is held to the end even if the caller leaves."""
        release = await self._slots.acquire(cost)
        running = asyncio.get_running_loop().run_in_executor(
            self._threads, copy_context().run, function, *arguments
        )
        running.add_done_callback(lambda done: (release(), done.cancelled() or done.exception()))
        try:
            return await asyncio.shield(running)
        finally:
            del running  # an error's traceback holds this frame, and the future holds the error
