"""Load a checkpoint, start the media workers and the backend, and put the pipeline together."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from pathlib import Path

from msgspec.structs import replace

from foveal.backends.base import Backend
from foveal.backends.local.backend import LocalBackend
from foveal.backends.local.model_files import ModelFiles
from foveal.backends.local.process import engine_fork_server
from foveal.backends.remote.address import read_addresses
from foveal.errors import StartError, quoted
from foveal.inputs.grammars.check import GrammarCheck
from foveal.media.config import MediaConfig
from foveal.media.processor import MediaProcessor
from foveal.media.resolver import OptionResolver
from foveal.media.sources.reader import SourceReader
from foveal.media.transforms.processor import ModelSource
from foveal.media.uuids.cache import UuidCache
from foveal.media.uuids.stored import StoredUuids
from foveal.media.workers.pool import MediaWorkers
from foveal.models.checkpoint import load_checkpoint
from foveal.models.draft import check_draft_model
from foveal.models.families.detect import choose_family
from foveal.pipeline.adapters import Adapters
from foveal.pipeline.frame_budget import lower_video_budget
from foveal.pipeline.pipeline import Pipeline
from foveal.pipeline.planning import ItemLimits, derive_budgets
from foveal.pipeline.resolution import log_cpu_cap
from foveal.runtime.admission import MIB, Admission
from foveal.runtime.fork_server import ForkServer
from foveal.runtime.metrics import Metrics
from foveal_shared.config import EngineConfig, Launch
from foveal_shared.cores import usable_cores
from foveal_shared.fairness import FairThreads
from foveal_shared.messages import Fault, StoreNote, StoreTraffic, Vocabulary
from foveal_shared.store import Store
from foveal_shared.store.address import absolute_address, without_password

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 60


@asynccontextmanager
async def start_pipeline(
    config: EngineConfig,
    media: MediaConfig,
    admission: Admission,
    fault_hooks: bool = False,
    fork_server: ForkServer | None = None,
) -> AsyncIterator[Pipeline]:
    """Start everything for the model in the folder `config.model`. The slow parts all load at once.

    `fork_server` is the engines', if the caller has started it early.
    """
    folder, trusted = Path(config.model), config.trust_remote_code
    source, cores = ModelSource(config.model, trusted), usable_cores(config.threads)
    threads = FairThreads(min(max(cores, 2), 8), "request")
    reader = SourceReader(media, admission, threads)
    limits, metrics = ItemLimits(media.limit_mm_per_prompt), Metrics()
    store_log, stored_uuids = _StoreLog(metrics), None
    if remote := bool(read_addresses(config.backend)):
        try:
            from foveal.backends.remote.backend import RemoteBackend
        except ModuleNotFoundError as e:
            raise StartError(f"--backend needs the grpc extra ({e}): pip install 'foveal[grpc]'") from e
    async with AsyncExitStack() as stack:
        fork_server = stack.enter_context(closing(fork_server or engine_fork_server(config)))
        if not remote:
            fork_server.start()
        if config.store is not None:
            store = await stack.enter_async_context(_open_store(config.store, config.store_max_gb, store_log))
            config, stored_uuids = replace(config, store=store.address), StoredUuids(store)
            stack.push_async_callback(stored_uuids.close)
        family = await asyncio.to_thread(choose_family, source, remote)
        if not remote:
            files = stack.enter_context(closing(await asyncio.to_thread(ModelFiles, folder, trusted, cores)))
            if draft := config.speculative_config.draft_model:
                held = await asyncio.to_thread(ModelFiles, Path(draft), False, cores, is_hashed=False)
                files.draft = stack.enter_context(closing(held))
        workers = MediaWorkers(preload=(family.preload, source) if family else None, threads=config.threads)
        await stack.enter_async_context(workers)
        if family:
            workers.start()
        checkpoint = await asyncio.to_thread(
            load_checkpoint, folder, trusted, config.chat_template, remote, config.runner
        )
        planners = checkpoint.family.planners if checkpoint.family else {}
        task, context = checkpoint.task, checkpoint.info.context or math.inf
        task_kwargs = task.media_options if task else None
        options = OptionResolver(planners, media.mm_processor_kwargs, media.media_io_kwargs, task_kwargs)
        config = replace(config, runner="pooling" if task else "generate")
        if task and task.most_tokens and task.most_tokens < context and not config.max_model_len:
            config = replace(config, max_model_len=task.most_tokens)
        adapters = stack.enter_context(closing(await asyncio.to_thread(Adapters, config)))
        if remote:
            backend: Backend = RemoteBackend(config, checkpoint, metrics)
        else:
            if files.draft:
                await asyncio.to_thread(check_draft_model, files.draft.folder, checkpoint.tokenizer)
            budgets = await asyncio.to_thread(derive_budgets, planners, options)
            allowed = tuple(replace(b, may_shrink=m == "video") for m, b in budgets.items() if limits.of(m))
            vocabulary = Vocabulary(checkpoint.tokenizer.as_json(), checkpoint.eos_tokens)
            launch = Launch(replace(config, chat_template=None), fault_hooks, allowed, adapters.configured)
            backend = LocalBackend(launch, files, vocabulary, fork_server, metrics, store_log.record)
        await stack.enter_async_context(backend.running())
        if family:
            await workers.ready()
        await backend.ready()
        if backend.most_frame_rows:
            await asyncio.to_thread(lower_video_budget, planners, options, backend.most_frame_rows)
        if backend.is_on_cpu:
            log_cpu_cap(planners, options)
        uuids = UuidCache(int(media.uuid_cache_mb * MIB), stored_uuids)
        processor = MediaProcessor(workers, reader, uuids, backend.cache_mb)
        metrics.caches |= processor.caches
        metrics.queued_choices.set_function(lambda: admission.choices)
        metrics.queued_bytes.set_function(lambda: admission.bytes)
        check = stack.enter_context(closing(GrammarCheck(cores)))
        yield Pipeline(
            checkpoint, options, limits, processor, backend, admission, metrics, threads, check, adapters
        )


class _StoreLog:
    """Logs each kind of fault once a minute at most, however many entries or requests meet it."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._logged: dict[Fault, float] = {}

    def record(self, note: StoreNote) -> None:
        if isinstance(note, StoreTraffic):
            self._metrics.store_entries.labels(note.kind, note.direction).inc(note.entries)
            self._metrics.store_bytes.labels(note.kind, note.direction).inc(note.bytes)
            return
        self._metrics.store_faults.labels(note.fault).inc(note.count)
        if time.monotonic() - self._logged.get(note.fault, -math.inf) >= _QUIET_SECONDS:
            self._logged[note.fault] = time.monotonic()
            logger.warning("the store has a fault, and requests go on: %s", quoted(note.message, 300))


@asynccontextmanager
async def _open_store(address: str, most_gb: float, log: _StoreLog) -> AsyncIterator[Store]:
    """A bad address raises `StartError`. A Redis that is down gets a warning, and is used once it is up."""
    with ExitStack() as stack:
        try:
            store = stack.enter_context(closing(Store(absolute_address(address), most_gb, log.record)))
            await store.check()
        except ValueError as error:
            name = quoted(without_password(address), 200)
            raise StartError(f"--store {name} cannot be used: {error}") from error
        logger.info("the store is %s, of at most %g GiB", without_password(store.address), most_gb)
        yield store
