"""Faults of the engine and its requests. Each method injects one, and returns once the server recovers."""

import asyncio
import contextlib
import os
import random
import signal
import time
from collections.abc import AsyncIterator

import httpx

from foveal.backends.local.backend import LocalBackend
from foveal.errors import BenchError
from foveal.runtime.tasks import abandon, gather_in_order
from foveal.tools.drill.load import Body, Lost, ask
from foveal.tools.drill.requests import about_a_new_picture, garbage_frames
from foveal_shared.messages import Abort

# The faults that restart the engine. The others must not.
RESTARTING = ("kill", "freeze", "stall", "poison", "weights", "temp")

_POLL_SECONDS = 0.02
_THRASH_ROUNDS = 100


class Faults:
    """A method raises `BenchError` if the server does not handle its fault correctly."""

    def __init__(
        self, http: httpx.AsyncClient, backend: LocalBackend, with_pictures: bool, timeout_s: float
    ) -> None:
        self.recoveries: list[float] = []  # seconds from each fault until `/health` lists a new engine
        self._http, self._backend = http, backend
        self._with_pictures, self._timeout_s = with_pictures, timeout_s
        self._rng = random.Random(1)

    async def kill(self) -> None:
        async with self._recovering() as pid:
            os.kill(pid, signal.SIGKILL)

    async def freeze(self) -> None:
        async with self._recovering() as pid:
            os.kill(pid, signal.SIGSTOP)

    async def stall(self) -> None:
        """Make a step hang, while the engine's loop goes on sending heartbeats."""
        async with self._recovering() as pid:
            hanging = asyncio.create_task(self._ask(_with_fault("hang")))
            try:
                while pid in await self._pids():  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
            finally:
                abandon(hanging)

    async def poison(self) -> None:
        """Send a request that segfaults any engine. Sending it again must cause no further restart."""
        body = _with_fault("crash") | {"cache_salt": str(self._rng.random())}
        async with self._recovering():
            for _ in range(2):
                try:
                    await self._ask(body)
                except Lost as error:
                    if "quarantined" not in str(error):
                        raise
                else:
                    raise BenchError("the poison request was answered")

    async def garbage(self) -> None:
        if (engine := next(iter(self._backend.engines), None)) is None:
            raise BenchError("there is no engine to send garbage to")
        for _ in range(20):
            engine.send_frames([b"garbage", *garbage_frames(self._rng)])
            engine.send("garbage", Abort())  # a changed byte can leave a valid request

    async def hang_ups(self) -> None:
        """Disconnect in the middle of a request body, and at various times after it."""
        _, writer = await asyncio.open_connection(self._http.base_url.host, self._http.base_url.port)
        head = f"POST /v1/completions HTTP/1.1\r\nX-Api-Key: {self._http.headers['x-api-key']}\r\n"
        writer.write(head.encode() + b'Host: localhost\r\nContent-Length: 99\r\n\r\n{"prompt"')
        await gather_in_order(self._leave_after(0.001 * 2**step) for step in range(10))
        writer.close()

    async def thrash(self) -> None:
        """Send long prompts and new pictures, until both caches evict and a request is preempted."""
        before = await self._backend.stats()
        for _ in range(_THRASH_ROUNDS):
            bodies = [self._long_prompt() for _ in range(4)]
            bodies += [
                about_a_new_picture(self._rng) | {"max_tokens": 1} for _ in range(4) if self._with_pictures
            ]
            await gather_in_order(map(self._ask, bodies))
            now = await self._backend.stats()
            evicted_units = now.evicted_units > before.evicted_units or not self._with_pictures
            evicted_blocks = now.evicted_blocks > before.evicted_blocks
            if evicted_units and evicted_blocks and now.preemptions > before.preemptions:
                return
        raise BenchError("the caches could not be made to thrash")

    def _long_prompt(self) -> Body:
        """The drill's KV cache holds two contexts, so several of these overflow it as they decode."""
        half, vocab_size = self._backend.max_model_len // 2, self._backend.vocab_size
        prompt = self._rng.choices(range(vocab_size // 4, vocab_size // 2), k=half)
        return {"prompt": prompt, "max_tokens": half // 2}

    async def _leave_after(self, seconds: float) -> None:
        body = about_a_new_picture(self._rng) if self._with_pictures else {"prompt": "Once"}
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._ask(body | {"max_tokens": None, "n": 2}), seconds)

    async def _ask(self, body: Body) -> None:
        await ask(self._http, body, self._timeout_s)

    @contextlib.asynccontextmanager
    async def _recovering(self) -> AsyncIterator[int]:
        """Yield the engine's pid, and then wait until another engine serves."""
        try:
            async with asyncio.timeout(self._timeout_s):
                pid, began = await self._engine_other_than(None), time.perf_counter()
                yield pid
                await self._engine_other_than(pid)
        except TimeoutError:
            raise BenchError(f"the server had not recovered after {self._timeout_s:g} s") from None
        self.recoveries.append(time.perf_counter() - began)

    async def _engine_other_than(self, pid: int | None) -> int:
        while not (others := await self._pids() - {pid}):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return others.pop()

    async def _pids(self) -> set[int]:
        return {engine["pid"] for engine in (await self._http.get("/health")).json()["engines"]}


def _with_fault(fault: str) -> Body:
    return {"prompt": "Once", "max_tokens": 1, "vllm_xargs": {"fault": fault}}
