"""Faults of the machine and of other clients. Each method injects one, and returns once it is over."""

import asyncio
import contextlib
import math
import random
import secrets
import shutil
import sys
from collections.abc import AsyncIterator

import httpx

from foveal.errors import BenchError
from foveal.runtime.tasks import abandon
from foveal.tools.drill.faults import Faults
from foveal.tools.drill.load import Body, Load, Lost, ask
from foveal.tools.drill.requests import about_a_new_picture, named
from foveal.tools.drill.sandbox import Sandbox
from foveal_shared.cores import usable_cores
from foveal_shared.weights import weight_files

_BUSY_PER_CORE = 3
_TOKENS = 16  # that every stream must get while a fault lasts
_GREEDY_REQUESTS = 16  # of each kind
# A busy loop that exits if the drill is killed.
_SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"


class CannotRun(Exception):
    """This machine or this model lacks what the fault needs."""


class ExternalFaults:
    """A method raises `BenchError` if the server mishandles its fault. `neighbour` has another API key."""

    def __init__(
        self,
        http: httpx.AsyncClient,
        neighbour: httpx.AsyncClient,
        faults: Faults,
        load: Load,
        sandbox: Sandbox,
        with_pictures: bool,
        timeout_s: float,
    ) -> None:
        self._http, self._neighbour, self._faults, self._load = http, neighbour, faults, load
        self._sandbox, self._with_pictures, self._timeout_s = sandbox, with_pictures, timeout_s
        self._rng = random.Random(2)

    async def weights(self) -> None:
        """Replace the weight files with garbage, and then kill the engine."""
        for path in weight_files(self._sandbox.model):
            (other := path.with_name("other")).write_bytes(b"These are not the weights.")
            other.replace(path)
        await self._faults.kill()

    async def temp(self) -> None:
        """Remove the temporary folder, and then kill the engine."""
        shutil.rmtree(self._sandbox.temporary)
        await self._faults.kill()
        self._sandbox.temporary.mkdir()

    async def busy(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(_BUSY_PER_CORE * usable_cores()):
                await stack.enter_async_context(_spinning())
            await self._advance()

    async def greedy(self) -> None:
        """Another key asks for every slot, sends pictures and schemas, and leaves uploads unfinished."""
        bodies: list[Body] = [{"prompt": "Once", "n": 128, "max_tokens": 200} for _ in range(2)]
        for _ in range(_GREEDY_REQUESTS):
            pattern = {"regex": f"{secrets.token_hex()}[a-z]+"}
            bodies.append({"prompt": "Once", "max_tokens": 8, "structured_outputs": pattern})
            bodies += [about_a_new_picture(self._rng) | {"max_tokens": 8}] if self._with_pictures else []
        jobs = [asyncio.create_task(ask(self._neighbour, body, self._timeout_s)) for body in bodies]
        uploads = [
            self._neighbour.post("/v1/completions", content=_never_ending()) for _ in range(_GREEDY_REQUESTS)
        ]
        tasks = [*jobs, *map(asyncio.create_task, uploads)]
        try:
            await self._advance()
            for job in (job for job in jobs if job.done()):
                job.result()
            if all(job.done() for job in jobs[:2]):
                raise BenchError("the streams waited until the neighbour's large job had ended")
        finally:
            for task in tasks:
                abandon(task)

    async def rollback(self) -> None:
        """Rebind a uuid after a Redis snapshot, then kill Redis and restart it from that snapshot."""
        if (redis := self._sandbox.redis) is None:
            raise CannotRun("it needs redis-server and the redis package")
        if not self._with_pictures:
            raise CannotRun("it needs a model that reads pictures")
        uuid = secrets.token_hex()
        earlier, latest = (about_a_new_picture(self._rng) for _ in range(2))
        wrong = await self._scores(named(earlier, uuid))
        await redis.snapshot()
        expected = await self._scores(named(latest, uuid))
        await redis.kill()
        await redis.start()
        for _ in range(_TOKENS):
            scores = await self._scores(named(latest, uuid, alone=True))
            if math.dist(scores, expected) >= math.dist(scores, wrong):
                raise BenchError("a uuid gave an earlier picture")
            await asyncio.sleep(0.1)

    async def _scores(self, body: Body) -> list[float]:
        """The first token's top logprobs, which tell two pictures apart even if their answers are equal."""
        scored = {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 20}
        reply = await self._http.post("/v1/chat/completions", json=body | scored)
        if reply.is_error:
            raise Lost(f"{reply.status_code} {reply.text}")
        first = reply.json()["choices"][0]["logprobs"]["content"][0]
        return [top["logprob"] for top in first["top_logprobs"]]

    async def _advance(self) -> None:
        for _ in range(_TOKENS):
            await self._load.advance()


@contextlib.asynccontextmanager
async def _spinning() -> AsyncIterator[None]:
    """Run a busy process in its own session, since Linux may divide the CPU among sessions first."""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", _SPIN, start_new_session=True)
    try:
        yield
    finally:
        process.kill()
        await process.wait()


async def _never_ending() -> AsyncIterator[bytes]:
    yield b'{"prompt": "'
    await asyncio.Event().wait()
