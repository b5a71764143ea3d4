"""Ask the engines what they hold, for `/metrics`."""

import asyncio
import contextlib
from collections.abc import Mapping

from foveal.backends.local.process import EngineProcess
from foveal.backends.local.supervisor import Supervisor
from foveal.runtime.admission import MIB
from foveal.runtime.metrics import CacheUse, Metrics
from foveal.runtime.tasks import gather_in_order
from foveal_shared.messages import Ready, Stats

_TIMEOUT_SECONDS = 0.5  # an engine answers between its steps too, so only a frozen one takes this long


class Gauges:
    """An engine that does not answer keeps its last figures, until it is replaced."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._known: dict[EngineProcess, tuple[Ready, Stats]] = {}
        known = self._known.values()
        metrics.caches["kv"] = CacheUse(
            lambda: sum(ready.kv_cache_mb * MIB for ready, _ in known),
            lambda: sum(_mb(ready, stats.used_blocks, stats.used_states) * MIB for ready, stats in known),
        )
        metrics.caches["encoder"] = CacheUse(
            lambda: sum(ready.encoder_cache_mb * MIB for ready, _ in known),
            lambda: sum(stats.encoder_cache_bytes for _, stats in known),
        )

    async def ask(self, serving: Mapping[Supervisor, Ready]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await gather_in_order(self._ask(supervisor, ready) for supervisor, ready in serving.items())

    def forget(self, engine: EngineProcess) -> None:
        self._known.pop(engine, None)

    def show(self, engines: int, choices: int) -> None:
        """Set the gauges. `choices` counts all open ones, and those that no engine runs count as waiting."""
        metrics, known = self._metrics, self._known.values()
        running = sum(stats.running for _, stats in known)
        held = sum(_mb(ready, stats.pinned_blocks, stats.pinned_states) for ready, stats in known)
        metrics.serving.set(engines)
        metrics.running.set(running)
        metrics.waiting.set(max(choices - running, 0))
        metrics.kv_usage.set(held / (sum(ready.kv_cache_mb for ready, _ in known) or 1))

    async def _ask(self, supervisor: Supervisor, ready: Ready) -> None:
        engine = supervisor.engine
        if engine and (stats := await supervisor.inspect()) and supervisor.engine is engine:
            counted = self._known[engine][1].preemptions if engine in self._known else 0
            self._metrics.preemptions.inc(max(stats.preemptions - counted, 0))
            self._known[engine] = ready, stats


def _mb(ready: Ready, blocks: int, states: int) -> float:
    """The part of an engine's KV cache that so many blocks and recurrent states take."""
    in_states = ready.state_mb * states / (ready.state_slots or 1)
    return (ready.kv_cache_mb - ready.state_mb) * blocks / ready.kv_blocks + in_states
