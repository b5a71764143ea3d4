"""Share a few slots fairly among API keys, and among one key's requests, however much each has queued."""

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
class _Queue:
    """One API key's jobs, ordered by virtual finish time, as in weighted fair queueing."""

    jobs: list[tuple[float, int, asyncio.Future[None]]] = field(default_factory=list)
    ends: dict[Hashable, float] = field(default_factory=dict)  # by request
    clock: float = 0


class FairSlots:
    """A semaphore that is fair among API keys. One key alone may take all `size` slots.

    A key that holds none gets one of `size` extra slots, so it need not wait for another key's long jobs.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._held: Counter[bytes] = Counter()
        self._queues: dict[bytes, _Queue] = {}  # least recently served first
        self._arrivals = count()

    @contextlib.asynccontextmanager
    async def hold(self, cost: float = 1) -> AsyncIterator[None]:
        release = await self.acquire(cost)
        try:
            yield
        finally:
            release()

    async def acquire(self, cost: float = 1) -> Callable[[], None]:
        """Wait for a slot, and return the function that releases it. Within a key, cheaper jobs go first."""
        owner, request = current_client.get()
        queue, turn = self._queues.setdefault(owner, _Queue()), asyncio.get_running_loop().create_future()
        queue.ends[request] = max(queue.ends.get(request, 0), queue.clock) + cost
        heapq.heappush(queue.jobs, (queue.ends[request], next(self._arrivals), turn))

        def release() -> None:
            self._held -= Counter([owner])
            self._dispatch()

        self._dispatch()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled():
                release()
            raise
        return release

    def _dispatch(self) -> None:
        while self._queues:
            owner = min(self._queues, key=self._held.__getitem__)
            if self._held.total() >= self._size * (1 if self._held[owner] else 2):
                return
            queue = self._queues.pop(owner)
            end, _, turn = heapq.heappop(queue.jobs)
            if queue.jobs:
                queue.clock += max(end - queue.clock, 0) / (len(queue.jobs) + 1)
                queue.ends = {
                    request: finish for request, finish in queue.ends.items() if finish > queue.clock
                }
                self._queues[owner] = queue
            if not turn.cancelled():
                self._held[owner] += 1
                turn.set_result(None)


class FairThreads:
    """A thread pool behind `FairSlots`, for work that would block an event loop."""

    def __init__(self, size: int, name: str) -> None:
        self._slots, self._threads = FairSlots(size), ThreadPoolExecutor(2 * size, name)

    async def run(self, function: Callable[..., T], *arguments: object, cost: float = 1) -> T:
        """Run a function on a thread. It cannot be cancelled, so it keeps its slot if the caller leaves."""
        release = await self._slots.acquire(cost)
        running = asyncio.get_running_loop().run_in_executor(
            self._threads, copy_context().run, function, *arguments
        )
        running.add_done_callback(lambda done: (release(), done.cancelled() or done.exception()))
        try:
            return await asyncio.shield(running)
        finally:
            del running  # breaks a reference cycle: future, exception, traceback, this frame
