"""The local backend: an engine process on this machine, and the streams that outlive it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import count
from typing import Self

from foveal.backends.process import EngineProcess
from foveal.backends.quarantine import STRIKES, Quarantine
from foveal.backends.stream import Choice, Stream
from foveal.backends.supervisor import Supervisor
from foveal.errors import EngineError, Quarantined
from foveal.media.library import MediaLibrary
from foveal.nursery import Nursery
from foveal.tasks import abandon
from foveal_shared.config import Budget, EngineConfig
from foveal_shared.messages import Inspect, Ready, RequestEvent, Stats, Vocabulary

logger = logging.getLogger(__name__)


class LocalBackend:
    """Puts streams on the engine that serves now. A request id starts with its stream's name and a dot."""

    max_model_len: int
    vocab_size: int
    cache_mb: float  # for KV and encoder entries together

    def __init__(
        self,
        config: EngineConfig,
        fault_hooks: bool,
        budgets: tuple[Budget, ...],
        vocabulary: Vocabulary,
        spare: Nursery,
    ) -> None:
        self.engine: EngineProcess | None = None
        self.restarts = 0
        self.interrupted = 0  # streams that were in flight when an engine was lost
        self._vocabulary = vocabulary
        self._names = map(str, count())
        self._streams: dict[str, Stream] = {}  # oldest first
        self._quarantine: Quarantine[Stream] = Quarantine()
        self._inspections: dict[str, asyncio.Queue[Stats | None]] = {}
        self._refusal: str | None = None
        self._started = asyncio.Event()
        self._supervising = asyncio.create_task(Supervisor(config, fault_hooks, budgets, self, spare).run())
        self._supervising.add_done_callback(self._give_up)

    @classmethod
    @asynccontextmanager
    async def start(
        cls,
        config: EngineConfig,
        fault_hooks: bool,
        budgets: tuple[Budget, ...],
        vocabulary: Vocabulary,
        spare: Nursery,
    ) -> AsyncIterator[Self]:
        """Returns while the engine still loads. Await `ready` before the first request."""
        backend = cls(config, fault_hooks, budgets, vocabulary, spare)
        try:
            yield backend
        finally:
            backend.stop("the engine has been shut down")
            abandon(backend._supervising)
            await asyncio.wait([backend._supervising])

    async def ready(self) -> None:
        """Raises `StartError`."""
        await self._started.wait()
        if self._supervising.done():
            await self.lost()

    async def lost(self) -> None:
        """Waits for as long as engines can be started, and then raises `StartError`."""
        await asyncio.shield(self._supervising)

    @property
    def pids(self) -> list[int]:
        """Of the engines that can serve now."""
        return [self.engine.pid] if self.engine else []

    @asynccontextmanager
    async def open(self, choices: Sequence[Choice], library: MediaLibrary) -> AsyncIterator[Stream]:
        """While there is no engine, the stream opens all the same, and waits."""
        name = next(self._names)
        stream = Stream(choices, library, (f"{name}.{n}" for n in count()), self._progressed)
        await stream.make_units()
        self._check_not_stopped()
        self._streams[name] = stream
        try:
            self._place(stream)
            yield stream
        finally:
            del self._streams[name]
            stream.close()

    async def stats(self) -> Stats:
        """Of the engine that serves now, or else of the next."""
        self._check_not_stopped()
        name = next(self._names)
        answers = self._inspections[name] = asyncio.Queue()
        try:
            if self.engine:
                self.engine.send(name, Inspect())
            if (stats := await answers.get()) is None:
                raise EngineError(str(self._refusal), 503)
            return stats
        finally:
            del self._inspections[name]

    def stop(self, reason: str) -> None:
        """Fail the open requests and all later ones."""
        self._refusal = self._refusal or reason
        self._place_all(None)
        for stream in self._streams.values():
            stream.fail(EngineError(self._refusal, 503))
        for answers in self._inspections.values():
            answers.put_nowait(None)
        self._started.set()

    def engine_up(self, engine: EngineProcess, ready: Ready) -> None:
        if self._refusal:
            return
        if self._started.is_set():
            self.restarts += 1
            logger.info("engine %d serves, and %d open requests go on", engine.pid, len(self._streams))
        self.max_model_len, self.vocab_size = ready.max_model_len, ready.vocab_size
        self.cache_mb = ready.kv_cache_mb + ready.encoder_cache_mb
        self._started.set()
        engine.send("", self._vocabulary)
        self._place_all(engine)
        for name in self._inspections:
            engine.send(name, Inspect())

    def engine_down(self, reason: str) -> None:
        in_flight = [stream for stream in self._streams.values() if stream.in_flight]
        self.interrupted += len(in_flight)
        self._place_all(None)
        if culprit := self._quarantine.crashed(in_flight):
            cause = f"the engine was lost {STRIKES} times while it ran alone; the last time, {reason}"
            logger.error("a request is quarantined: %s", cause)
            culprit.fail(Quarantined(f"this request is quarantined: {cause}"))

    def hear(self, event: RequestEvent) -> None:
        if isinstance(event, Stats):
            if answers := self._inspections.get(event.request_id):
                answers.put_nowait(event)
        elif stream := self._streams.get(event.request_id.partition(".")[0]):
            stream.hear(event)

    def _progressed(self, stream: Stream) -> None:
        if self._quarantine.clear(stream):
            self._place_all(self.engine)

    def _place_all(self, engine: EngineProcess | None) -> None:
        """The stream on trial goes last, once the others have left."""
        self.engine = engine
        for stream in sorted(self._streams.values(), key=lambda stream: stream is self._quarantine.on_trial):
            self._place(stream)

    def _place(self, stream: Stream) -> None:
        stream.run_on(self.engine if self._quarantine.on_trial in (None, stream) else None)

    def _check_not_stopped(self) -> None:
        if self._refusal:
            raise EngineError(self._refusal, 503)

    def _give_up(self, supervising: asyncio.Task[object]) -> None:
        if not supervising.cancelled():
            self.stop(str(supervising.exception()))
