"""Serve a model with fault hooks, and inject one fault after another under load.

The frontend runs in this process, on a loopback port. The drill can so reach the engine's socket and counters
without a route or flag that exposes them.
"""

import asyncio
import random
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import httpx
from msgspec.structs import replace

from foveal.backends.local.backend import LocalBackend
from foveal.errors import BenchError
from foveal.media.config import MediaConfig
from foveal.pipeline.startup import start_pipeline
from foveal.runtime.admission import Admission
from foveal.server.config import ServerConfig
from foveal.server.server import bind, listening
from foveal.tools.drill.faults import RESTARTING, CannotRun, Faults
from foveal.tools.drill.load import Load, Tally
from foveal.tools.drill.report import Outcome
from foveal.tools.drill.requests import questions
from foveal.tools.drill.sandbox import open_sandbox
from foveal_shared.config import EngineConfig

_PROMPT_ROOM = 256  # tokens
_SLACK_SECONDS = 300  # beyond the timeouts, before a token counts as lost
_AUDIT_SECONDS = 10


class Drill:
    def __init__(self, backend: LocalBackend, admission: Admission, load: Load, faults: Faults) -> None:
        self._backend, self._admission, self._load, self._faults = backend, admission, load, faults

    async def run(self, name: str, times: int) -> Outcome:
        backend, problems = self._backend, []
        restarts, interrupted = backend.restarts, backend.interrupted
        self._faults.recoveries = []
        async with self._load.running() as tally:
            for _ in range(times):
                await self._load.advance()
                try:
                    await getattr(self._faults, name)()
                except CannotRun as reason:
                    return Outcome(name, 0, Tally(), 0, 0, [], [], not_run=str(reason))
                except BenchError as error:
                    problems.append(str(error))
            await self._load.advance()
        restarts, interrupted = backend.restarts - restarts, backend.interrupted - interrupted
        if restarts and name not in RESTARTING:
            problems.append("the engine was restarted")
        problems += await self._leaks()
        return Outcome(name, times, tally, restarts, interrupted, self._faults.recoveries, problems)

    async def _leaks(self) -> list[str]:
        for _ in range(_AUDIT_SECONDS * 10):
            stats, admission = await self._backend.stats(), self._admission
            held = {
                "requests": stats.running + stats.waiting,
                "KV blocks": stats.pinned_blocks,
                "recurrent states": stats.pinned_states,
                "encoder entries": stats.pinned_units,
                "units of pixels": stats.held_pixels,
                "places in the queue": admission.choices,
                "queued bytes": admission.bytes,
            }
            if not any(held.values()):
                break
            await asyncio.sleep(0.1)
        return [f"{count} {what} are still held" for what, count in held.items() if count]


@asynccontextmanager
async def start_drill(
    config: EngineConfig, streams: int, tokens: int, with_redis: bool = False
) -> AsyncIterator[Drill]:
    """Start the server and record its answers without faults. The model's files are never modified."""
    server = ServerConfig(
        served_model_name=("drill",),
        api_key=(secrets.token_hex(), secrets.token_hex()),
        shutdown_timeout=0,
        disable_access_log=True,
    )
    timeout_s = config.engine_timeout + config.stall_timeout + _SLACK_SECONDS
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with AsyncExitStack() as stack:
        sandbox = await stack.enter_async_context(open_sandbox(Path(config.model), with_redis))
        config = replace(config, model=str(sandbox.model), max_model_len=tokens + _PROMPT_ROOM)
        config = replace(config, store=sandbox.redis.address if sandbox.redis else None)
        listener = stack.enter_context(bind("127.0.0.1", 0))
        pipeline = await stack.enter_async_context(
            start_pipeline(config, MediaConfig(), server.admission(), fault_hooks=True)
        )
        url = await stack.enter_async_context(listening(pipeline, server, listener))
        http, neighbour = [
            await stack.enter_async_context(
                httpx.AsyncClient(
                    base_url=url, headers={"x-api-key": key}, timeout=None, limits=limits, trust_env=False
                )
            )
            for key in server.api_key
        ]
        with_pictures = bool(pipeline.checkpoint.family and pipeline.checkpoint.template)
        load = Load(http, questions(streams, tokens, with_pictures, random.Random(0)), timeout_s)
        await load.learn_the_answers()
        backend = pipeline.backend
        assert isinstance(backend, LocalBackend)
        faults = Faults(http, neighbour, backend, load, sandbox, with_pictures, timeout_s)
        yield Drill(backend, pipeline.admission, load, faults)
