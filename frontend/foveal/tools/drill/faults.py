"""The drill's faults. Each public method injects one, and returns once the server has recovered."""

import asyncio
import contextlib
import math
import os
import random
import secrets
import shutil
import signal
import sys
import time
from collections.abc import AsyncIterator

import httpx

from foveal.backends.local.backend import LocalBackend
from foveal.errors import BenchError
from foveal.runtime.tasks import abandon, gather_in_order
from foveal.tools.drill.load import Body, Load, Lost, ask
from foveal.tools.drill.requests import about_a_new_picture, garbage_frames, named
from foveal.tools.drill.sandbox import Sandbox
from foveal_shared.cores import usable_cores
from foveal_shared.messages import Abort
from foveal_shared.weights import weight_files

# The faults that restart the engine. The others must not.
RESTARTING = ("kill", "freeze", "stall", "poison", "weights", "temp")

_POLL_SECONDS = 0.02
_THRASH_ROUNDS = 100
_BUSY_PER_CORE = 3
_TOKENS = 16  # that every stream must get while a fault lasts
_GREEDY_REQUESTS = 16  # of each kind
# A busy loop that exits if the drill is killed.
_SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"


class CannotRun(Exception):
    """This machine or this model lacks what the fault needs."""


class Faults:
    """A method raises `BenchError` if the server mishandles its fault. `neighbour` has another API key."""

    def __init__(
        self,
        http: httpx.AsyncClient,
        neighbour: httpx.AsyncClient,
        backend: LocalBackend,
        load: Load,
        sandbox: Sandbox,
        with_pictures: bool,
        timeout_s: float,
    ) -> None:
        self.recoveries: list[float] = []  # seconds from each fault until `/health` lists a new engine
        self._http, self._neighbour, self._backend, self._load = http, neighbour, backend, load
        self._sandbox, self._with_pictures, self._timeout_s = sandbox, with_pictures, timeout_s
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

    async def weights(self) -> None:
        """Replace the weight files with garbage, and then kill the engine."""
        for path in weight_files(self._sandbox.model):
            (other := path.with_name("other")).write_bytes(b"These are not the weights.")
            other.replace(path)
        await self.kill()

    async def temp(self) -> None:
        """Remove the temporary folder, and then kill the engine."""
        shutil.rmtree(self._sandbox.temporary)
        await self.kill()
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
