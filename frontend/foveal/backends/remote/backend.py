"""The remote backend: a pool of remote workers, and the streams that outlive them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from foveal.backends.base import MAX_UNREAD, Backend, Choice, TokenStream
from foveal.backends.remote.address import read_addresses
from foveal.backends.remote.dialect import KV_TRANSFER
from foveal.backends.remote.pictures import Pictures
from foveal.backends.remote.pool import Pool
from foveal.backends.remote.relay import Relay
from foveal.errors import StartError, bad_request
from foveal.models.checkpoint import Checkpoint
from foveal.runtime.metrics import CacheUse, Metrics
from foveal.runtime.tasks import abandon, gather_in_order
from foveal.runtime.trace import Trace
from foveal_shared.config import EngineConfig
from foveal_shared.messages import Token
from foveal_shared.sampling import SamplingError

logger = logging.getLogger(__name__)

_CACHE_MB = 1024
_HEADER_SECONDS = 5  # after that a stream needs its headers, to send keep-alives
_USUAL_CONTEXT = 8192  # where neither the workers nor the configuration state one
# The flags that only a local engine reads.
_LOCAL = (
    "device",
    "dtype",
    "quantization",
    "model_impl",
    "engines",
    "kv_cache_mb",
    "gpu_memory_utilization",
    "max_num_batched_tokens",
    "enable_prefix_caching",
    "speculative_config",
)


class RemoteStream(TokenStream):
    """With `MAX_UNREAD` unread tokens it stops reading, and the workers hold the rest."""

    def __init__(self, choices: Sequence[Choice], pool: Pool, pictures: Pictures, metrics: Metrics) -> None:
        super().__init__(len(choices))
        self._room = asyncio.Semaphore(MAX_UNREAD)
        self._begun = asyncio.Event()
        self._early_error: Exception | None = None
        relays = (
            Relay(choice, pool, pictures, metrics, partial(self._give, index))
            for index, choice in enumerate(choices)
        )
        self._tasks = [asyncio.create_task(self._run(relay)) for relay in relays]

    async def begun(self) -> None:
        """Wait a while for a first token, so that a worker's refusal can still become the HTTP status."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._begun.wait(), _HEADER_SECONDS)
        if self._early_error:
            raise self._early_error

    def abort(self, index: int) -> None:
        super().abort(index)
        abandon(self._tasks[index])

    def fail(self, error: Exception) -> None:
        if not self._begun.is_set():
            self._early_error = error
            self._begun.set()
        super().fail(error)

    def close(self) -> None:
        for task in self._tasks:
            abandon(task)

    def _make_room(self) -> None:
        self._room.release()

    async def _run(self, relay: Relay) -> None:
        try:
            await relay.run()
        except Exception as error:
            self.fail(error)

    async def _give(self, index: int, token: Token) -> None:
        await self._room.acquire()
        self._inbox.put_nowait((index, token))
        self._begun.set()


class RemoteBackend(Backend):
    least_max_tokens = 1
    gives_raw_vectors = False

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, metrics: Metrics) -> None:
        self.vocab_size = checkpoint.info.vocab_size
        # No protocol has a salt that its servicer reads.
        self.takes_tenants = config.share_worker_caches
        self._config, self._context = config, checkpoint.info.context
        addresses = read_addresses(config.backend)
        self.takes_resized_images = all(address.kind != "trtllm" for address in addresses)
        self._pool = Pool(addresses, checkpoint, config)
        self._metrics, self._pictures = metrics, Pictures(self.cache_mb)
        # The workers' caches tell their hits, and not their sizes.
        metrics.caches |= {name: CacheUse(lambda: 0, lambda: 0) for name in ("kv", "encoder")}
        metrics.caches["pixels"] = self._pictures.cache.use
        self._streams: set[RemoteStream] = set()
        usual = EngineConfig(model=config.model)
        for name in (name for name in _LOCAL if getattr(config, name) != getattr(usual, name)):
            logger.warning("--%s has no effect with --backend; set it on the workers", name.replace("_", "-"))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        workers = self._pool.workers
        tasks = [asyncio.create_task(worker.watch()) for worker in workers]
        try:
            yield
        finally:
            self.stop("the server has been shut down")
            for task in tasks:
                abandon(task)
            await asyncio.wait(tasks)
            await gather_in_order(worker.close() for worker in workers)

    async def ready(self) -> None:
        """Check every worker once, and wait until one serves. The others join when they are up."""
        workers, patience = self._pool.workers, self._config.stall_timeout
        await gather_in_order(worker.check() for worker in workers)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while not any(w.serves or w.is_mismatched for w in workers):
                    await self._pool.changed()
        for worker in (w for w in workers if w.is_mismatched):
            raise StartError(f"{worker.address} cannot be used: {worker.problem}")
        if not any(worker.serves for worker in workers):
            problems = "".join(f"\n  {worker.address}: {worker.problem}" for worker in workers)
            raise StartError(f"no worker served within {patience:g} s (--stall-timeout):{problems}")

    async def lost(self) -> None:
        await asyncio.Event().wait()  # a worker may always come back

    @asynccontextmanager
    async def open(self, choices: Sequence[Choice], trace: Trace) -> AsyncIterator[TokenStream]:
        trace.enter("worker")
        self._check_not_stopped()
        if choices[0].sampling.prompt_logprobs is not None:
            raise bad_request(
                "prompt_logprobs", "and echo with logprobs need the local engine, not --backend"
            )
        if choices[0].sampling.max_tokens == 0 and not choices[0].sampling.pooling:
            raise SamplingError("max_tokens", "must be at least 1 on a server with --backend")
        if len(choices) > 1 and (choices[0].sampling.extra_args or {}).get(KV_TRANSFER):
            raise bad_request(
                KV_TRANSFER, "is for one choice on a remote worker; send one prompt, with n at 1"
            )
        stream = RemoteStream(choices, self._pool, self._pictures, self._metrics)
        self._streams.add(stream)
        try:
            await stream.begun()
            yield stream
        finally:
            self._streams.remove(stream)
            stream.close()

    def stop(self, reason: str) -> None:
        self._refuse(reason, self._streams)

    def health(self) -> tuple[bool, dict[str, object]]:
        workers = [{"backend": w.address.kind, "serving": w.serves} for w in self._pool.workers]
        can_serve = not self._refusal and any(w.serves for w in self._pool.workers)
        return can_serve, {"engines": [], "workers": workers}

    async def measure(self) -> None:
        self._metrics.serving.set(sum(w.serves for w in self._pool.workers))
        self._metrics.running.set(sum(w.load for w in self._pool.workers))

    @property
    def cache_mb(self) -> float:
        given = self._config.encoder_cache_mb
        return _CACHE_MB if given is None else given

    @property
    def max_model_len(self) -> int:
        stated = [w.description.context for w in self._pool.workers if w.description]
        theirs = min(filter(None, stated), default=self._context)
        return min(filter(None, [theirs, self._config.max_model_len]), default=_USUAL_CONTEXT)
