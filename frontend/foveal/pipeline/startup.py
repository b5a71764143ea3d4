"""Load a checkpoint, start the workers and the backend, and put the pipeline together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

from msgspec.structs import replace

from foveal.backends.local.backend import LocalBackend
from foveal.backends.local.model_files import ModelFiles
from foveal.backends.local.process import engine_fork_server
from foveal.backends.remote import remote_backend
from foveal.inputs.grammars.check import GrammarCheck
from foveal.media.config import MediaConfig
from foveal.media.options import OptionResolver
from foveal.media.processor import MediaProcessor
from foveal.media.sources.reader import SourceReader
from foveal.media.transforms.processor import ModelSource
from foveal.media.uuids.cache import UuidCache
from foveal.media.uuids.stored import StoredUuids
from foveal.media.workers.pool import MediaWorkers
from foveal.models.checkpoint import load_checkpoint
from foveal.models.families.detect import choose_family
from foveal.pipeline.pipeline import Pipeline
from foveal.pipeline.planning import ItemLimits, derive_budgets
from foveal.pipeline.storage import StoreLog, open_store
from foveal.runtime.admission import MIB, Admission
from foveal.runtime.fork_server import ForkServer
from foveal.runtime.metrics import Metrics
from foveal_shared.config import EngineConfig, Launch
from foveal_shared.cores import usable_cores
from foveal_shared.fairness import FairThreads
from foveal_shared.messages import Vocabulary


@asynccontextmanager
async def start_pipeline(
    config: EngineConfig,
    media: MediaConfig,
    admission: Admission,
    fault_hooks: bool = False,
    fork_server: ForkServer | None = None,
) -> AsyncIterator[Pipeline]:
    """`config.model` is a folder. The fork_server, the media workers and the tokenizer all load at once.

    `fork_server` is one that the caller has started early.
    """
    source = ModelSource(config.model, config.trust_remote_code)
    cores = usable_cores(config.threads)
    threads = FairThreads(min(max(cores, 2), 8), "request")
    sources = SourceReader(media, admission, threads)
    item_limits, metrics = ItemLimits(media.limit_mm_per_prompt), Metrics()
    store_log, stored_names = StoreLog(metrics), None
    make_remote = remote_backend(config.backend)
    remote = make_remote is not None
    async with AsyncExitStack() as stack:
        fork_server = stack.enter_context(closing(fork_server or engine_fork_server(config)))
        if not remote:
            fork_server.start()
        if config.store is not None:
            store = await stack.enter_async_context(open_store(config.store, config.store_max_gb, store_log))
            config, stored_names = replace(config, store=store.address), StoredUuids(store)
            stack.push_async_callback(stored_names.close)
        family_class = await asyncio.to_thread(choose_family, source, remote)
        if not remote:
            files = stack.enter_context(
                closing(
                    await asyncio.to_thread(ModelFiles, Path(config.model), config.trust_remote_code, cores)
                )
            )
        workers = await stack.enter_async_context(
            MediaWorkers(
                preload=family_class.preload if family_class else None, source=source, threads=config.threads
            )
        )
        if family_class:
            workers.start()
        checkpoint = await asyncio.to_thread(
            load_checkpoint, Path(config.model), config.trust_remote_code, config.chat_template, remote
        )
        family = checkpoint.family
        planners = family.planners if family else {}
        options = OptionResolver(planners, media.mm_processor_kwargs, media.media_io_kwargs)
        if make_remote:
            backend = make_remote(config, checkpoint, metrics)
        else:
            budgets = await asyncio.to_thread(derive_budgets, planners, options)
            allowed = tuple(budget for modality, budget in budgets.items() if item_limits.of(modality))
            vocabulary = Vocabulary(checkpoint.tokenizer.as_json(), checkpoint.eos_tokens)
            launch = Launch(replace(config, chat_template=None), fault_hooks, allowed)
            backend = LocalBackend(launch, files, vocabulary, fork_server, metrics, store_log.hear)
        await stack.enter_async_context(backend.running())
        if family_class:
            await workers.ready()
        await backend.ready()
        names = UuidCache(int(media.uuid_cache_mb * MIB), stored_names)
        library = MediaProcessor(workers, sources, names, backend.cache_mb)
        metrics.caches |= library.caches
        metrics.queued_choices.set_function(lambda: admission.choices)
        metrics.queued_bytes.set_function(lambda: admission.bytes)
        grammars = stack.enter_context(closing(GrammarCheck(cores)))
        yield Pipeline(
            checkpoint, options, item_limits, library, backend, admission, metrics, threads, grammars
        )
