"""The local backend: an engine process on this machine."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import count
from typing import Self

from foveal.backends.process import EngineProcess, spawn_engine
from foveal.backends.stream import Choice, Stream
from foveal.errors import EngineError, StartError
from foveal.media.library import MediaLibrary
from foveal.tasks import abandon
from foveal_shared.config import EngineConfig
from foveal_shared.messages import CannotStart, Inspect, Ready, RequestEvent, Stats

logger = logging.getLogger(__name__)

Listener = Callable[[RequestEvent | EngineError], None]


class LocalBackend:
    """Passes each of the engine's events to whoever listens for its request id."""

    max_model_len: int
    vocab_size: int

    def __init__(self, engine: EngineProcess) -> None:
        self._engine = engine
        self._listeners: dict[str, Listener] = {}
        self._ids = map(str, count())
        self._started: asyncio.Future[Ready | CannotStart] = asyncio.get_running_loop().create_future()

    @classmethod
    @asynccontextmanager
    async def start(cls, config: EngineConfig) -> AsyncIterator[Self]:
        """Returns while the engine still loads. Await `ready` before the first request."""
        async with spawn_engine(config) as engine:
            backend = cls(engine)
            tasks = [asyncio.create_task(backend._dispatch()), asyncio.create_task(backend._watch())]
            try:
                yield backend
            finally:
                for task in tasks:
                    abandon(task)

    async def ready(self) -> None:
        started = await self._started
        if isinstance(started, CannotStart):
            raise StartError(f"the engine cannot start: {started.message}")
        self.max_model_len, self.vocab_size = started.max_model_len, started.vocab_size

    @property
    def pids(self) -> list[int]:
        """Of the engines that can serve now."""
        return [self._engine.process.pid] if self._engine.process.returncode is None else []

    @asynccontextmanager
    async def open(self, choices: Sequence[Choice], library: MediaLibrary) -> AsyncIterator[Stream]:
        stream = Stream(self._engine, library, {next(self._ids): choice for choice in choices})
        async with self._listening(stream.request_ids, stream.hear):
            try:
                await stream.submit()
                yield stream
            finally:
                stream.close()

    async def stats(self) -> Stats:
        request_id = next(self._ids)
        answers: asyncio.Queue[RequestEvent | EngineError] = asyncio.Queue()
        async with self._listening([request_id], answers.put_nowait):
            self._engine.send(request_id, Inspect())
            answer = await answers.get()
        if isinstance(answer, EngineError):
            raise answer
        assert isinstance(answer, Stats)
        return answer

    @asynccontextmanager
    async def _listening(self, request_ids: Sequence[str], listener: Listener) -> AsyncIterator[None]:
        if not self.pids:
            raise EngineError(self._exit_message(), 503)
        self._listeners.update(dict.fromkeys(request_ids, listener))
        try:
            yield
        finally:
            for request_id in request_ids:
                del self._listeners[request_id]

    async def _dispatch(self) -> None:
        while True:
            for event in await self._engine.receive():
                if isinstance(event, Ready | CannotStart):
                    if not self._started.done():
                        self._started.set_result(event)
                elif listener := self._listeners.get(event.request_id):
                    listener(event)

    async def _watch(self) -> None:
        await self._engine.process.wait()
        if not self._started.done():
            self._started.set_result(CannotStart(self._exit_message()))
            return
        logger.error("%s; restart the server", self._exit_message())
        for listener in set(self._listeners.values()):
            listener(EngineError(self._exit_message(), 503))

    def _exit_message(self) -> str:
        return f"the engine process has exited with status {self._engine.process.returncode}"
