"""The local backend: engine processes on this machine, and the streams that outlive them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from itertools import count
from typing import NoReturn

from msgspec.structs import astuple, replace

from foveal.backends.base import Backend, Choice
from foveal.backends.local.gauges import Gauges
from foveal.backends.local.model_files import ModelFiles
from foveal.backends.local.process import EngineProcess
from foveal.backends.local.stream import Stream
from foveal.backends.local.supervisor import Supervisor
from foveal.backends.quarantine import MAX_CRASHES, Quarantine
from foveal.backends.router import Router
from foveal.errors import EngineError, Quarantined
from foveal.runtime.fork_server import ForkServer
from foveal.runtime.metrics import Metrics
from foveal.runtime.tasks import abandon, gather_in_order
from foveal.runtime.trace import Trace
from foveal_shared.config import Launch
from foveal_shared.messages import Failed, Missing, Ready, Stats, StoreNote, Token, Vocabulary

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 30
_POLL_SECONDS = 0.01


class LocalBackend(Backend):
    """Puts streams on the engines that serve now. A request id starts with its stream's name and a dot."""

    def __init__(
        self,
        launch: Launch,
        files: ModelFiles,
        vocabulary: Vocabulary,
        fork_server: ForkServer,
        metrics: Metrics,
        on_note: Callable[[StoreNote], None],
    ) -> None:
        self.restarts = 0
        self.interrupted = 0  # streams that were in flight when an engine was lost
        self._vocabulary, self._metrics, self._on_note = vocabulary, metrics, on_note
        self.takes_drafts = bool(launch.config.speculative_config.num_speculative_tokens)
        self._folder = launch.config.model
        self._has_store = launch.config.store is not None
        self._names = map(str, count())
        self._streams: dict[str, Stream] = {}  # oldest first
        self._router: Router[Supervisor] = Router(launch.config.max_num_seqs)
        self._quarantine: Quarantine[Stream] = Quarantine()
        self._readies: dict[Supervisor, Ready] = {}
        self._gauges = Gauges(metrics)
        self._started = asyncio.Event()
        self._supervisors = [
            Supervisor(replace(launch, number=number), files, self, fork_server)
            for number in range(launch.config.engines)
        ]
        self._isolating = self._supervisors[0]  # the one whose engine runs suspects
        self._supervising = asyncio.create_task(self._supervise())
        self._supervising.add_done_callback(self._give_up)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """On exit, this waits for the engines to finish their writes to the store."""
        try:
            yield
        finally:
            self.stop("the engine has been shut down")
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_FLUSH_SECONDS):
                        if self._has_store:
                            await gather_in_order(s.inspect(flush=True) for s in self._supervisors)
            finally:
                abandon(self._supervising)
                await asyncio.wait([self._supervising])

    async def ready(self) -> None:
        await self._started.wait()
        if self._supervising.done():
            await self.lost()

    async def lost(self) -> None:
        await asyncio.shield(self._supervising)

    @property
    def engines(self) -> list[EngineProcess]:
        """The engines that can serve now."""
        return list(self._serving())

    @property
    def pids(self) -> list[int]:
        return [engine.pid for engine in self.engines]

    def health(self) -> tuple[bool, dict[str, object]]:
        report: dict[str, object] = {"engines": [{"pid": pid} for pid in self.pids]}
        if problems := [self._problem_of(s) for s in self._supervisors if s.problem]:
            report["restarting"] = problems
        return bool(self.pids), report

    @property
    def max_model_len(self) -> int:
        return min(ready.max_model_len for ready in self._readies.values())

    @property
    def cache_mb(self) -> float:
        """The KV and encoder caches of all engines together."""
        return sum(ready.kv_cache_mb + ready.encoder_cache_mb for ready in self._readies.values())

    @asynccontextmanager
    async def open(self, choices: Sequence[Choice], trace: Trace) -> AsyncIterator[Stream]:
        """If no engine serves just now, the stream opens anyway and waits for one."""
        name = next(self._names)
        stream = Stream(choices, (f"{name}.{n}" for n in count()), self._progressed)
        try:
            if not stream.has_units:
                trace.enter("cut")
                if stream.should_encode_early():
                    self._streams[name] = stream
                    self._place([stream])
                await stream.make_units()
            trace.enter("queue")
            self._check_not_stopped()
            if outage := self._outage():
                raise outage
            if len(self._supervisors) > 1 and stream.engine in (serving := self._serving()):
                # It was routed before its units were known.
                self._router.remember(serving[stream.engine], stream.prefix_hashes())
            self._streams[name] = stream
            self._place([stream])
            yield stream
        finally:
            self._streams.pop(name, None)
            stream.close()

    async def measure(self) -> None:
        await self._gauges.ask({s: self._readies[s] for s in self._serving().values()})
        loads = (stream.load if stream.has_units else stream.in_flight for stream in self._streams.values())
        self._gauges.show(len(self.engines), choices=sum(loads))

    async def stats(self) -> Stats:
        """Sum the statistics of all engines, waiting for any that is being replaced."""
        while True:
            self._check_not_stopped()
            answers = await gather_in_order(s.inspect() for s in self._supervisors)
            if all(answers):
                return Stats(
                    "", *map(sum, zip(*(astuple(stats)[1:] for stats in answers if stats), strict=True))
                )
            await asyncio.sleep(_POLL_SECONDS)

    def stop(self, reason: str) -> None:
        self._refuse(reason, self._streams.values())
        self._started.set()

    def engine_up(self, supervisor: Supervisor, engine: EngineProcess, ready: Ready) -> None:
        if self._refusal:
            return
        if supervisor in self._readies:
            self.restarts += 1
            self._metrics.engine_restarts.inc()
            waiting = sum(stream.engine is None for stream in self._streams.values())
            logger.info("engine %d serves, and %d open requests go on", engine.pid, waiting)
        self._readies[supervisor] = ready
        self.vocab_size = ready.vocab_size
        self.is_on_cpu |= ready.device == "cpu"
        self.most_frame_rows = min(filter(None, (self.most_frame_rows, ready.most_frame_rows)), default=None)
        engine.early_rows = ready.encoder_cache_rows // 2  # half, so that few are evicted before their use
        if len(self._readies) >= len(self._supervisors):
            self._started.set()
        engine.send("", self._vocabulary)
        self._place_all()

    def engine_down(self, supervisor: Supervisor, engine: EngineProcess, reason: str) -> None:
        in_flight = [
            stream for stream in self._streams.values() if stream.engine is engine and stream.in_flight
        ]
        self.interrupted += len(in_flight)
        self._metrics.interruptions.inc(len(in_flight))
        self._router.forget(supervisor)
        self._gauges.forget(engine)
        if self._quarantine.isolated is None:
            self._isolating = supervisor  # so that suspects put no healthy engine at risk
        if culprit := self._quarantine.crashed(in_flight):
            cause = f"the engine was lost {MAX_CRASHES} times while it ran alone; the last time, {reason}"
            logger.error("a request is quarantined: %s", cause)
            self._metrics.quarantines.inc()
            culprit.fail(Quarantined(f"this request is quarantined: {cause}"))
        self._place_all()

    def cannot_start(self, supervisor: Supervisor) -> None:
        if self._isolating is supervisor:
            self._isolating = next(iter(self._serving().values()), supervisor)
            self._place_all()
        for stream in self._streams.values():
            if stream.has_units and (outage := self._outage()):
                stream.fail(outage)

    def handle(self, event: Token | Missing | Failed | StoreNote) -> None:
        if isinstance(event, StoreNote):
            self._on_note(event)
        elif stream := self._streams.get(event.request_id.partition(".")[0]):
            stream.handle(event)

    async def _supervise(self) -> NoReturn:
        """Run the supervisors. This ends only if one of the first engines cannot start."""
        tasks = [asyncio.create_task(s.run()) for s in self._supervisors]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await ended.pop()
        finally:
            for task in tasks:
                abandon(task)
            await asyncio.wait(tasks)

    def _outage(self) -> EngineError | None:
        """The error for requests while no engine can be expected soon, or else `None`."""
        if any(s.is_worth_waiting_for for s in self._supervisors):
            return None
        return EngineError(
            f"no engine can start, and the server keeps trying: {self._problem_of(self._supervisors[0])}", 503
        )

    def _problem_of(self, supervisor: Supervisor) -> str:
        return (supervisor.problem or "").replace(self._folder, "the model's folder")

    def _progressed(self, stream: Stream) -> None:
        if self._quarantine.clear(stream):
            self._place_all()

    def _place_all(self) -> None:
        """Place every stream. An isolated suspect goes last, once the others have left its engine."""
        self._place(sorted(self._streams.values(), key=lambda stream: stream is self._quarantine.isolated))

    def _place(self, streams: Sequence[Stream]) -> None:
        """Give each stream an engine or make it wait. It stays on its engine if it can."""
        isolated = self._quarantine.isolated
        serving = self._serving()
        free = {engine: s for engine, s in serving.items() if not (isolated and s is self._isolating)}
        loads = self._loads(free)
        for stream in streams:
            if stream is isolated:
                stream.run_on(self._isolating.engine if self._isolating.engine in serving else None)
            elif stream in self._quarantine or not free:
                stream.run_on(None)
            elif stream.engine not in free and len(self._supervisors) == 1:
                stream.run_on(next(iter(free)))
            elif stream.engine not in free:
                chosen = self._router.choose(stream.prefix_hashes(), loads)
                loads[chosen] += stream.load
                stream.run_on(chosen.engine)

    def _serving(self) -> dict[EngineProcess, Supervisor]:
        return {s.engine: s for s in self._supervisors if s.engine and not self._refusal}

    def _loads(self, engines: dict[EngineProcess, Supervisor]) -> dict[Supervisor, int]:
        loads = dict.fromkeys(engines.values(), 0)
        for stream in self._streams.values() if len(engines) > 1 else ():
            if stream.engine in engines:
                loads[engines[stream.engine]] += stream.load
        return loads

    def _give_up(self, supervising: asyncio.Task[object]) -> None:
        if not supervising.cancelled():
            self.stop(str(supervising.exception()))
