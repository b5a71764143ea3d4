"""Run the pipeline on a separate thread, so that it neither needs nor disturbs the caller's event loop."""

import asyncio
import concurrent.futures
import contextlib
import os
import random
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from msgspec.structs import replace

from foveal.errors import EngineError
from foveal.llm.lora import LoraReader
from foveal.llm.params import read_params
from foveal.llm.settings import read_settings
from foveal.models.download import with_models_found
from foveal.pipeline.pipeline import Pipeline
from foveal.pipeline.startup import start_pipeline
from foveal.runtime.admission import Admission
from foveal.runtime.tasks import abandon
from foveal.server.reading.fields import Reader
from foveal_shared.sampling import SamplingParams

T = TypeVar("T")


class BackgroundPipeline:
    """Finds the model, then loads it in the background. Its methods are for the caller's threads."""

    def __init__(self, reader: Reader, settings: dict[str, Any]) -> None:
        config, self._media, seed = read_settings(reader, settings)
        # On the caller's thread, so that Ctrl-C can stop a download.
        self.config = with_models_found(config)
        self.started: concurrent.futures.Future[Pipeline] = concurrent.futures.Future()
        self.started.set_running_or_notify_cancel()  # a waiter that is cancelled does not cancel it
        self.loras = LoraReader(bool(config.backend))
        self._seeds = None if seed is None else random.Random(seed)
        self._requests: set[asyncio.Task[Any]] = set()
        self._closing = threading.Lock()
        self._closed = False
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(self._serve())
        self._thread = threading.Thread(target=self._run, name="foveal", daemon=True)
        self._thread.start()

    def check_process(self) -> None:
        """Raise in a forked child, which has a copy of this object but none of its threads."""
        if os.getpid() != self._pid:
            raise RuntimeError(
                "this model belongs to the process that made it, and cannot be used after a fork; "
                "make one in the child, or share one through `foveal serve`"
            )

    def params(self, reader: Reader, given: object) -> SamplingParams:
        params = read_params(reader, given, self.started.result().checkpoint.sampling)
        if params.seed is None and self._seeds:
            return replace(params, seed=self._seeds.getrandbits(63))
        return params

    def submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> concurrent.futures.Future[T]:
        """Run a coroutine on the pipeline's thread. Cancelling the future aborts it."""
        self.check_process()

        async def tracked() -> T:
            task = asyncio.current_task()
            assert task is not None
            self._requests.add(task)
            task.add_done_callback(self._requests.remove)
            try:
                return await work()
            except asyncio.CancelledError:
                raise _shut_down() if self._closed else asyncio.CancelledError from None

        with self._closing:
            if self._closed:
                raise _shut_down()
            return asyncio.run_coroutine_threadsafe(tracked(), self._loop)

    def close(self) -> None:
        """Stop the pipeline, and wait for its processes to end. In a forked child it does nothing."""
        if os.getpid() != self._pid:
            return
        with self._closing, contextlib.suppress(RuntimeError):  # the loop of a start that failed is closed
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._serving.cancel)
        if threading.current_thread() is not self._thread:  # the garbage collector may call this on it
            self._thread.join()

    def _run(self) -> None:
        failure: BaseException = _shut_down()
        with contextlib.closing(self._loop):
            try:
                self._loop.run_until_complete(self._serving)
            except asyncio.CancelledError:
                pass
            except Exception as error:
                failure = error
            self._loop.run_until_complete(_end(asyncio.all_tasks(self._loop)))
        if not self.started.done():
            self.started.set_exception(failure)

    async def _serve(self) -> None:
        async with start_pipeline(self.config, self._media, Admission()) as pipeline:
            self.started.set_result(pipeline)
            try:
                await asyncio.Event().wait()
            finally:
                await _end(set(self._requests))


async def _end(tasks: set[asyncio.Task[Any]]) -> None:
    for task in tasks:
        abandon(task)
    if tasks:
        await asyncio.wait(tasks)


def _shut_down() -> EngineError:
    return EngineError("this model has been shut down", 503)
