"""Ways to run coroutines together that leave no task behind."""

import asyncio
import signal
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Hashable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


async def gather_in_order(coroutines: Iterable[Coroutine[Any, Any, T]], ahead: int | None = None) -> list[T]:
    """Like `asyncio.gather`, but it raises the first error in argument order, and cancels the rest.

    With `ahead`, at most that many are started and not yet collected.
    """
    results: list[T] = []
    tasks: deque[asyncio.Task[T]] = deque()
    try:
        for coroutine in coroutines:
            tasks.append(asyncio.create_task(coroutine))
            if len(tasks) == ahead:
                results.append(await tasks.popleft())
        while tasks:
            results.append(await tasks.popleft())
        return results
    finally:
        for task in tasks:
            abandon(task)


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Return the outcome of the coroutine that ends first, and cancel the rest. A tie goes by order."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            abandon(task)


def abandon(task: asyncio.Task[Any]) -> None:
    """Cancel a task, and ignore its outcome even if that is an error."""
    task.cancel()
    task.add_done_callback(lambda done: done.cancelled() or done.exception())


def cancel_on_signals() -> None:
    """Cancel this task on a signal. Only Ctrl-C cancels it twice, since wrappers often repeat SIGTERM."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(task.cancel))
    signal.signal(
        signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(lambda: task.cancelling() or task.cancel())
    )


class SharedWork(Generic[T]):
    """Callers that ask for one key at one time share one task. It is cancelled when the last one leaves."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[T]] = {}
        self._callers: Counter[Hashable] = Counter()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._tasks

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(work())
        self._callers[key] += 1
        try:
            return await asyncio.shield(self._tasks[key])
        finally:
            self._callers[key] -= 1
            if not self._callers[key]:
                del self._callers[key]
                abandon(self._tasks.pop(key))
