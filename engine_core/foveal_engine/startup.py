"""Load the model, size the caches, and put the engine's parts together."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from foveal_engine.kernels.device import choose_placement, free_bytes, set_up_gpu
from foveal_engine.models.adapters import Adapters
from foveal_engine.models.base import Model
from foveal_engine.models.drafting import load_drafter
from foveal_engine.models.loader import load_model, warm_imports
from foveal_engine.scheduler.cache.encoder import EncoderCache, Work
from foveal_engine.scheduler.cache.manager import KVCacheManager
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS
from foveal_engine.scheduler.cache.states import SLOTS_PER_REQUEST, StateCache
from foveal_engine.scheduler.scheduler import Policy, Scheduler
from foveal_engine.scheduler.snapshots import regular_interval
from foveal_engine.scheduler.validation import Validator
from foveal_engine.store.naming import StoreKeys
from foveal_engine.worker.drafting import ModelDrafter
from foveal_engine.worker.memory import room_for_the_weights
from foveal_engine.worker.options import RunnerOptions, choose_options, choose_speculation
from foveal_engine.worker.partition import take_partition
from foveal_engine.worker.profile import encoder_peak, sizes_beside_encoder
from foveal_engine.worker.runner import Runner
from foveal_engine.worker.sizing import (
    MIB,
    budget_beside_streams,
    choose_sizes,
    most_pinned,
    within_utilization,
)
from foveal_engine.worker.trial import try_model
from foveal_shared.adapters import Adapter
from foveal_shared.config import Budget, EngineConfig
from foveal_shared.messages import Ready

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    validator: Validator
    scheduler: Scheduler
    runner: Runner
    options: RunnerOptions
    ready: Ready
    store_keys: StoreKeys | None


def warm_up(config: EngineConfig) -> None:
    """Do once, in the fork server, what every engine would repeat.

    Neither CUDA nor OpenMP's threads survive a fork, so this touches no device and computes no tensor.
    """
    warm_imports(Path(config.model), config.model_impl, config.trust_remote_code)


def _encoder_work(model: Model) -> Callable[[int], Work]:
    token_flops = model.flops_per_token

    @functools.lru_cache(1024)
    def work_for(rows: int) -> Work:
        assert model.encoder is not None, "validation refuses a unit for a text model"
        return Work(model.encoder.stages(rows), model.encoder.flops(rows) / token_flops)

    return work_for


def _usable_bytes(device: torch.device, config: EngineConfig) -> int:
    free = free_bytes(device)
    if device.type != "cuda":
        return free
    return within_utilization(
        config, free, torch.cuda.memory_reserved(device), torch.cuda.mem_get_info(device)[1]
    )


def start_engine(
    config: EngineConfig,
    fault_hooks: bool = False,
    options: RunnerOptions | None = None,
    budgets: Sequence[Budget] = (),
    number: int = 0,
    file_hashes: Sequence[bytes] = (),
    adapters: Sequence[Adapter] = (),
) -> Engine:
    """Load the model in the folder `config.model`. Raises `ValueError` for what the user can put right.

    The runner must be used on the calling thread. The device chooses the options unless they are given.
    """
    placement = choose_placement(
        take_partition(config.device, number, config.engines, config.threads),
        config.dtype,
        config.quantization,
    )
    if placement.device.type == "cuda":
        set_up_gpu(placement.device)
    elif config.gpu_memory_utilization:
        logger.warning("--gpu-memory-utilization has no effect on a CPU; see --kv-cache-mb")
    with room_for_the_weights(Path(config.model), placement):
        model = load_model(
            Path(config.model),
            placement,
            config.model_impl,
            config.trust_remote_code,
            config.runner == "pooling",
        )
        draft_model = load_drafter(config.speculative_config, model, Path(config.model), placement)
    loaded = Adapters(model.sites, Path(config.model), placement)
    for adapter in adapters:
        loaded.load(adapter)
        loaded.trim([adapter])
    options, drafter = options or choose_options(model, placement, config.max_num_seqs), None
    if draft_model:  # before the caches are sized, since it has one of its own
        drafter = ModelDrafter(draft_model, model, placement, options)
        logger.info("drafts: %s", draft_model.path)
    store_keys = StoreKeys.of_model(file_hashes, placement) if config.store else None
    logger.info("%s; %s", placement, model.path)

    groups, block_bytes = model.kv_shape.groups, model.kv_shape.block_bytes(placement.dtype)
    row_bytes, state_bytes = model.row_width * placement.dtype.itemsize, model.kv_shape.state_bytes
    item_rows = max((budget.tokens for budget in budgets), default=0)
    unit_rows = max((budget.unit_rows for budget in budgets), default=0)
    whole_span = model.tower.blank(0).unit.rows if model.tower and model.both_ways else 0
    whole_span = model.context if model.has_two_towers else whole_span
    choose = functools.partial(
        choose_sizes,
        config,
        placement.device.type,
        block_bytes=block_bytes,
        model_context=model.context,
        item_rows=item_rows,
        row_bytes=row_bytes,
        groups=groups,
        whole_span=whole_span,
        state_bytes=state_bytes,
    )
    sizes, most_frame_rows = sizes_beside_encoder(
        budgets,
        unit_rows if model.attends else config.max_model_len or model.context,
        lambda rows: encoder_peak(model, placement.device, rows),
        lambda: (
            _usable_bytes(placement.device, config) - sum(m.mapped_bytes for m in (model, draft_model) if m)
        ),
        choose,
    )
    make_runner = Runner
    if fault_hooks:
        from foveal_engine.worker.fault_hooks import FaultyRunner, tighten

        make_runner, sizes = FaultyRunner, tighten(sizes, row_bytes, len(groups))
    logger.info(
        "KV cache %d MiB (%d tokens), encoder cache %d MiB, context %d tokens, %d tokens of work a step",
        sizes.blocks * block_bytes // MIB,
        sizes.blocks // len(groups) * BLOCK_TOKENS,
        sizes.encoder_bytes // MIB,
        sizes.max_model_len,
        sizes.step_budget,
    )
    if item_rows:
        rows = item_rows if model.attends else min(item_rows, sizes.max_model_len)
        logger.info("the largest item by default takes %.1f MiB of the encoder cache", rows * row_bytes / MIB)
    if config.max_model_len is None and sizes.max_model_len < model.context:
        logger.warning(
            "the model's context is %d tokens; a larger --kv-cache-mb would hold it", model.context
        )

    slots = config.max_num_seqs
    if model.attends and unit_rows and (fitting := most_pinned(sizes, unit_rows * row_bytes)) < slots:
        slots = fitting
        logger.info("%d requests run at once, since each holds its window's keys and values", slots)
    if state_bytes:
        slots = min(slots, sizes.state_slots // SLOTS_PER_REQUEST)
        logger.info(
            "%d recurrent states and snapshots take %d MiB, and %d requests run at once",
            *(sizes.state_slots, sizes.state_slots * state_bytes // MIB, slots),
        )

    policy = Policy(
        max_num_seqs=slots,
        step_budget=sizes.step_budget,
        prefix_caching=config.enable_prefix_caching and not model.has_two_towers,
        whole_spans=model.both_ways,
        whole_prompts=model.has_two_towers,
        has_store=store_keys is not None,
        budget_beside_streams=budget_beside_streams(
            config, placement.device.type, torch.get_num_threads(), model.flops_per_token
        ),
        speculation=choose_speculation(model, draft_model, placement, config.speculative_config),
    )
    entries = EncoderCache(sizes.encoder_bytes, row_bytes, _encoder_work(model))
    validator = Validator(
        vocab_size=model.text.vocab_size,
        max_model_len=sizes.max_model_len,
        rows_for=model.tower.rows_for if model.tower else None,
        attends=model.attends,
        has_two_towers=model.has_two_towers,
    )
    states = StateCache(sizes.state_slots, regular_interval(state_bytes, block_bytes), policy.prefix_caching)
    cache = KVCacheManager(groups, sizes.blocks, sizes.step_budget + whole_span, states)
    scheduler = Scheduler(policy, cache, entries)
    runner = make_runner(model, placement, sizes.blocks, options, sizes.state_slots, drafter, loaded)
    try_model(runner, Path(config.model), placement)
    state_mb, encoder_mb = sizes.state_slots * state_bytes / MIB, sizes.encoder_bytes / MIB
    ready = Ready(
        validator.max_model_len,
        validator.vocab_size,
        sizes.blocks,
        sizes.blocks * block_bytes / MIB + state_mb,
        encoder_mb,
        placement.device.type,
        encoder_cache_rows=sizes.encoder_bytes // row_bytes,
        state_slots=sizes.state_slots,
        state_mb=state_mb,
        most_frame_rows=most_frame_rows,
    )
    return Engine(validator, scheduler, runner, options, ready, store_keys)
