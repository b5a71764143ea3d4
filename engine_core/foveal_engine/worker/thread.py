"""The one thread that does all torch work, loading too.

OpenMP keeps a team of threads for each thread that uses it. With more threads than cores, they sleep between
operators instead of spinning, which is slow. A call through an executor would cost three times as much.
"""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


class RunnerThread:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="runner", daemon=True)
        self._thread.start()

    def call(self, function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        """Calls run in order. Cancelling the future does not stop one."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put(partial(_run, future, function, arguments))
        return future

    def close(self) -> None:
        """Wait for the calls that were made, and end the thread."""
        self._jobs.put(partial(setattr, self, "_closed", True))
        self._thread.join()

    def _work(self) -> None:
        while not self._closed:
            self._jobs.get()()  # unnamed, so that an idle thread keeps no batch alive


def _run(future: asyncio.Future[T], function: Callable[..., T], arguments: tuple[object, ...]) -> None:
    try:
        settle = partial(future.set_result, function(*arguments))
    except BaseException as error:
        # A future refuses `StopIteration`, and its caller would then wait for ever.
        failure = RuntimeError(repr(error)) if isinstance(error, StopIteration) else error
        settle = partial(future.set_exception, failure)
    future.get_loop().call_soon_threadsafe(lambda: future.cancelled() or settle())
