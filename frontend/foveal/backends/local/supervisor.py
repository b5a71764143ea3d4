"""Keep one engine running: start it, and start another whenever it is lost."""

import asyncio
import logging
import time
from itertools import count
from typing import NoReturn, Protocol

import zmq
from msgspec.structs import replace

from foveal.backends.local.model_files import ModelFiles, Stamps, WeightsChanged
from foveal.backends.local.process import EngineEvent, EngineProcess, spawn_engine
from foveal.errors import StartError
from foveal.runtime.fork_server import ForkError, ForkServer
from foveal_shared.config import Launch
from foveal_shared.messages import Failed, Inspect, Missing, Ready, Stats, StoreNote, Token

logger = logging.getLogger(__name__)

_DELAYS = (0, 0.25, 0.5, 1, 2, 4)  # before a restart, by the number of engines in a row that gave no token
_STEADY_SECONDS = 10  # an engine that was up for this long does not count among them, even if it was idle


class Listener(Protocol):
    def engine_up(self, supervisor: "Supervisor", engine: EngineProcess, ready: Ready) -> None: ...

    def engine_down(self, supervisor: "Supervisor", engine: EngineProcess, reason: str) -> None: ...

    def cannot_start(self, supervisor: "Supervisor") -> None: ...

    def handle(self, event: Token | Missing | Failed | StoreNote) -> None: ...


class Supervisor:
    def __init__(
        self, launch: Launch, files: ModelFiles, listener: Listener, fork_server: ForkServer
    ) -> None:
        self.engine: EngineProcess | None = None  # while it can serve
        self.problem: str | None = None  # why the last start failed, while there is no engine
        self.is_worth_waiting_for = True
        self._launch, self._files, self._listener, self._fork_server = launch, files, listener, fork_server
        self._up_since: float | None = None  # when the present engine became ready
        self._failures = 0
        self._inspections: dict[str, asyncio.Queue[Stats | None]] = {}
        self._names = map(str, count())

    async def run(self) -> NoReturn:
        """Keep an engine running for ever. Raises `StartError` only if the first one cannot start."""
        self._launch = replace(self._launch, file_hashes=await self._files.hashes())
        lost_at = None
        while True:
            try:
                reason, is_transient = await self._run_one(), True
            except WeightsChanged as error:
                reason, is_transient = str(error), False
            if self._up_since is not None:
                lost_at = time.monotonic()
                if lost_at - self._up_since > _STEADY_SECONDS:
                    self._failures = 0
            elif lost_at is None:
                raise StartError(f"the engine cannot start: {reason}")
            delay = _DELAYS[min(self._failures, len(_DELAYS) - 1)]
            self._failures += 1
            if reason != self.problem:
                logger.warning("%s; starting another engine%s", reason, f" in {delay} s" if delay else "")
            if self._up_since is None:
                patience = self._launch.config.stall_timeout if is_transient else 0
                self.problem, self.is_worth_waiting_for = reason, time.monotonic() - lost_at < patience
                self._listener.cannot_start(self)
            await asyncio.sleep(delay)

    async def inspect(self, flush: bool = False) -> Stats | None:
        """Ask the engine for its statistics. Returns `None` if there is none, or if it is lost first."""
        if self.engine is None:
            return None
        name = f"inspection {next(self._names)}"
        answers = self._inspections[name] = asyncio.Queue()
        try:
            self.engine.send(name, Inspect(flush))
            return await answers.get()
        finally:
            del self._inspections[name]

    async def _run_one(self) -> str:
        """Start an engine and run it until it is lost. Returns the reason."""
        self._up_since = None
        try:
            stamps = await self._files.verify()
            async with spawn_engine(self._fork_server, self._launch, self._files) as engine:
                try:
                    reason = await engine.listen(lambda event: self._handle(engine, stamps, event))
                finally:
                    self.engine = None
                    for answers in self._inspections.values():
                        answers.put_nowait(None)
                if self._up_since is not None:
                    self._listener.engine_down(self, engine, reason)
                return reason
        except ForkError as error:
            return f"the engine process {error}"
        except (OSError, zmq.ZMQError) as error:
            return f"the engine's socket and files cannot be made: {error}"

    def _handle(self, engine: EngineProcess, stamps: Stamps, event: EngineEvent) -> str | None:
        """Take an engine's event. Returns why the engine must not serve, if it must not."""
        if isinstance(event, Ready):
            if not self._files.is_unchanged(stamps):
                return f"the files in {self._files.folder} changed while they were loaded"
            self.engine, self._up_since = engine, time.monotonic()
            self.problem, self.is_worth_waiting_for = None, True
            # Open requests were admitted under these bounds and on this kind of device, so later engines
            # must not choose others.
            config = replace(
                self._launch.config, max_model_len=event.max_model_len, kv_cache_mb=event.kv_cache_mb
            )
            config = replace(config, device=event.device) if config.device == "auto" else config
            # A later engine loads each adapter at its first use.
            self._launch = replace(self._launch, config=config, adapters=())
            self._listener.engine_up(self, engine, event)
        elif isinstance(event, Stats):
            if answers := self._inspections.get(event.request_id):
                answers.put_nowait(event)
        else:
            if isinstance(event, Token):
                self._failures = 0
            self._listener.handle(event)
        return None
