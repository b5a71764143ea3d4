"""One remote worker: whether it serves, and the calls that run on it."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import grpc
from msgspec.structs import replace

from foveal.backends.remote.address import Address
from foveal.backends.remote.dialect import Attempt, Description, Dialect, Progress, mismatch
from foveal.backends.remote.pictures import Pictures
from foveal.backends.remote.sglang import Sglang
from foveal.backends.remote.trtllm import Trtllm
from foveal.backends.remote.vllm import Vllm
from foveal.errors import quoted
from foveal.models.checkpoint import Checkpoint
from foveal.runtime.tasks import SharedWork, first_of, gather_in_order
from foveal_shared.config import EngineConfig

logger = logging.getLogger(__name__)

DIALECTS: dict[str, type[Dialect[Any]]] = {"vllm": Vllm, "sglang": Sglang, "trtllm": Trtllm}

_RETRY_SECONDS = 0.25  # between checks of a worker that does not serve
_UNCHECKED = "it has not answered yet"
_UPLOADS = 2  # at once; each holds its tensors until they are sent
_CHANNEL = {
    "grpc.max_send_message_length": -1,
    "grpc.max_receive_message_length": -1,
    "grpc.enable_retries": 0,  # they would keep a copy of every payload
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
}


class Interrupted(Exception):
    """A call ended before its answer did. The message is the worker's, if it sent one."""

    def __init__(self, code: grpc.StatusCode, message: str, was_sent: bool) -> None:
        super().__init__(message)
        self.code, self.was_sent = code, was_sent


@dataclass(eq=False)
class _Call:
    cutoff: asyncio.Timeout
    heard: float = -math.inf
    sent: bool = False


class RemoteWorker:
    def __init__(
        self, address: Address, checkpoint: Checkpoint, config: EngineConfig, on_change: Callable[[], None]
    ) -> None:
        self.address = address
        self.problem: str | None = _UNCHECKED
        self.is_mismatched = False  # it has another model, or speaks another protocol
        self.description: Description | None = None  # the last one that matched our model
        self._outline, self._config, self._on_change = checkpoint.info, config, on_change
        self._channel = grpc.aio.insecure_channel(
            f"dns:///{address.host}:{address.port}", [*_CHANNEL.items()]
        )
        self.dialect = DIALECTS[address.kind](self._channel, checkpoint)
        # On the wire a stream of one message is a unary call, which would keep its request to its end.
        self._generate: Any = self._channel.stream_stream(f"{self.dialect.service}/Generate")
        self._embed: Any = self._channel.stream_stream(f"{self.dialect.service}/Embed")
        self._uploads = asyncio.Semaphore(_UPLOADS)
        self._calls: set[_Call] = set()
        self._aborts: set[asyncio.Task[None]] = set()
        self._checks: SharedWork[None] = SharedWork()

    @property
    def serves(self) -> bool:
        return self.problem is None

    @property
    def load(self) -> int:
        return len(self._calls)

    async def watch(self) -> NoReturn:
        """Keep checking the worker. If it stops serving, end only its silent calls: it may be draining."""
        while True:
            await self.check()
            patience = self._config.engine_timeout
            for call in () if self.serves else self._calls:
                if time.monotonic() - call.heard >= patience and not call.cutoff.expired():
                    call.cutoff.reschedule(0)
            await asyncio.sleep(patience / 4 if self.serves else _RETRY_SECONDS)

    async def check(self) -> None:
        await self._checks.run(None, self._check)

    async def has_survived(self) -> bool:
        """Whether it still serves after a failed call. A check that began earlier is not trusted."""
        for _ in range(1 + (None in self._checks)):
            if self.serves:
                await self.check()
        return self.serves

    async def generate(
        self, attempt: Attempt, pictures: Pictures, take: Callable[[Progress], Awaitable[bool]]
    ) -> Progress | None:
        """Run an attempt, or raise `Interrupted`. Returns the last message, or `None` if `take` ended it."""
        state = _Call(asyncio.timeout(None))
        try:
            async with state.cutoff:
                self._calls.add(state)
                return await self._call(state, attempt, pictures, take)
        except grpc.aio.AioRpcError as error:
            raise Interrupted(error.code(), error.details() or "", state.sent) from None
        except TimeoutError:
            raise Interrupted(grpc.StatusCode.UNAVAILABLE, "it fell silent", state.sent) from None
        finally:
            self._calls.remove(state)

    async def close(self) -> None:
        if self._aborts:
            await asyncio.wait(self._aborts, timeout=1)
        await self._channel.close(None)

    async def _call(
        self, state: _Call, attempt: Attempt, pictures: Pictures, take: Callable[[Progress], Awaitable[bool]]
    ) -> Progress | None:
        dialect, call, last = self.dialect, None, None
        pools = attempt.sampling.pooling is not None
        if adapter := attempt.prompt.adapter:
            attempt = replace(attempt, adapter_id=await dialect.adapter_id(adapter.name))
        media = await gather_in_order(dialect.media(item, pictures) for item in attempt.prompt.items)
        try:
            async with self._uploads if media else contextlib.nullcontext():
                assemble = (
                    partial(dialect.assemble_embedding, attempt)
                    if pools
                    else partial(dialect.assemble, attempt, media)
                )
                payload = await asyncio.to_thread(assemble) if media else assemble()
                dialect.check_size(attempt, len(payload))
                call = self._embed() if pools else self._generate()
                state.sent = await _send(call, payload)
                del payload, media, assemble
            # Read to the very end. A cancelled call is an abort, which would free the KV to be handed over.
            while (message := await call.read()) is not grpc.aio.EOF:
                state.heard = time.monotonic()
                progress = (
                    Progress(finish_reason="stop", vector=dialect.read_vector(message))
                    if pools
                    else dialect.read(message)
                )
                if progress.finish_reason is not None:
                    last = progress
                elif not await take(progress):
                    return None
            if not (last and last.finish_reason in ("stop", "length")):
                ending = f"it ended the answer with {quoted(last.finish_reason)}" if last else "it broke off"
                raise Interrupted(grpc.StatusCode.ABORTED, ending, state.sent)
            return last
        finally:
            if call and (call.cancel() or call.cancelled()):  # a cancelled read has cancelled it already
                task = asyncio.create_task(self._abort(attempt.id))
                self._aborts.add(task)
                task.add_done_callback(self._aborts.discard)

    async def _abort(self, request_id: str) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, grpc.aio.UsageError, TimeoutError):
            async with asyncio.timeout(self._config.engine_timeout):
                await self.dialect.abort(request_id)

    async def _check(self) -> None:
        before = self._state
        problem = self.problem = await self._find_problem()
        if self._state != before:
            if problem:
                logger.warning("%s takes no requests: %s", self.address, problem)
            else:
                logger.info("%s serves", self.address)
            self._on_change()

    @property
    def _state(self) -> tuple[object, ...]:
        """What counts as a change. A problem's wording does not, since it varies between checks."""
        return self.problem == _UNCHECKED, self.serves, self.is_mismatched, self.description

    async def _find_problem(self) -> str | None:
        """Check its model and its health. A health check may queue behind requests, so it has longer."""

        async def keep_asking() -> NoReturn:
            while True:
                await asyncio.sleep(self._config.engine_timeout / 4)
                await self._describe()

        try:
            description = await self._describe()
            difference = mismatch(description, self._config.model, self._outline)
            self.is_mismatched = difference is not None
            if difference:
                return difference
            self.description = description
            async with asyncio.timeout(self._config.stall_timeout):
                health_error = await first_of(self.dialect.health_error(), keep_asking())
            return None if health_error is None else f"it is not healthy: {quoted(health_error, 200)}"
        except TimeoutError:
            return "it does not answer in time"
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                self.is_mismatched = True
                return f"it is no gRPC worker of {self.dialect.name}"
            return f"it cannot be reached: {quoted(error.details() or error.code().name, 200)}"
        except Exception as error:  # whatever answers there, the watch must go on
            return f"its answer cannot be read: {quoted(error, 200)}"

    async def _describe(self) -> Description:
        async with asyncio.timeout(self._config.engine_timeout):
            return await self.dialect.describe()


async def _send(call: Any, payload: bytes) -> bool:
    """Send the request, and return whether that worked. If not, reading the call gives the cause."""
    try:
        await call.write(payload)
        await call.done_writing()
    except (asyncio.InvalidStateError, grpc.aio.AioRpcError, grpc.aio.InternalError):
        return False
    return True
