"""Keep an engine running: start it, and start another whenever it is lost."""

import asyncio
import logging
import time
from typing import NoReturn, Protocol

import zmq
from msgspec.structs import replace

from foveal.backends.process import EngineProcess, spawn_engine
from foveal.errors import StartError
from foveal.nursery import NoChild, Nursery
from foveal_shared.config import Budget, EngineConfig
from foveal_shared.messages import Ready, RequestEvent, Token

logger = logging.getLogger(__name__)

_DELAYS = (0, 0.25, 0.5, 1, 2, 4)  # before a restart, by the number of fruitless engines in a row
_STEADY_SECONDS = 10  # an engine that was up for this long was not fruitless, even if it was idle
_FAILED_RESTARTS = 5


class Client(Protocol):
    def engine_up(self, engine: EngineProcess, ready: Ready) -> None: ...

    def engine_down(self, reason: str) -> None: ...

    def hear(self, event: RequestEvent) -> None: ...


class Supervisor:
    def __init__(
        self,
        config: EngineConfig,
        fault_hooks: bool,
        budgets: tuple[Budget, ...],
        client: Client,
        spare: Nursery,
    ) -> None:
        self._config, self._fault_hooks, self._client = config, fault_hooks, client
        self._budgets, self._spare = budgets, spare
        self._up_since: float | None = None  # of the present engine
        self._fruitless = 0

    async def run(self) -> NoReturn:
        """Raises `StartError` if the first engine cannot start, or several later ones in a row."""
        attempts = 1
        while attempts:
            reason = await self._run_one()
            attempts = attempts - 1 if self._up_since is None else _FAILED_RESTARTS
            if self._up_since is not None and time.monotonic() - self._up_since > _STEADY_SECONDS:
                self._fruitless = 0
            if attempts:
                delay = _DELAYS[min(self._fruitless, len(_DELAYS) - 1)]
                self._fruitless += 1
                logger.warning("%s; starting another engine%s", reason, f" in {delay} s" if delay else "")
                await asyncio.sleep(delay)
        raise StartError(f"the engine cannot start: {reason}")

    async def _run_one(self) -> str:
        """Returns what ended it."""
        self._up_since = None
        try:
            async with spawn_engine(self._spare, self._config, self._fault_hooks, self._budgets) as engine:
                reason = await engine.attend(lambda event: self._hear(engine, event))
                if self._up_since is not None:
                    self._client.engine_down(reason)
                return reason
        except NoChild as error:
            return f"the engine process {error}"
        except (OSError, zmq.ZMQError) as error:
            return f"the engine's socket cannot be made: {error}"

    def _hear(self, engine: EngineProcess, event: Ready | RequestEvent) -> None:
        if isinstance(event, Ready):
            self._up_since = time.monotonic()
            # Open requests were admitted under these bounds, so later engines must not choose others.
            self._config = replace(
                self._config, max_model_len=event.max_model_len, kv_cache_mb=event.kv_cache_mb
            )
            self._client.engine_up(engine, event)
            return
        if isinstance(event, Token):
            self._fruitless = 0
        self._client.hear(event)
