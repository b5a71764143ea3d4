"""Load the model, size the caches, and put the engine's parts together."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from foveal_engine.admission import Door
from foveal_engine.cache.blocks import BLOCK_TOKENS, BlockPool
from foveal_engine.cache.encoder import EncoderCache
from foveal_engine.kernels.device import choose_placement, free_bytes
from foveal_engine.models import load_model, warm_imports
from foveal_engine.runner import Runner
from foveal_engine.scheduler import Policy, Scheduler
from foveal_engine.sizing import MIB, choose_sizes
from foveal_engine.techniques import Techniques, choose_techniques
from foveal_shared.config import EngineConfig
from foveal_shared.messages import Ready

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    door: Door
    scheduler: Scheduler
    runner: Runner
    techniques: Techniques
    ready: Ready


def warm_up(config: EngineConfig) -> None:
    """Do once, in the spare, what every engine would repeat.

    Neither CUDA nor OpenMP's threads survive a fork, so this touches no device and computes no tensor.
    """
    warm_imports(Path(config.model), config.model_impl)


def start_engine(
    config: EngineConfig, fault_hooks: bool = False, techniques: Techniques | None = None
) -> Engine:
    """`config.model` is a folder by now. Raises `ValueError` for what the user can put right.

    The runner must be used on the calling thread. The device chooses the techniques unless they are given.
    """
    placement = choose_placement(config.device, config.dtype, config.quantization)
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)  # Triton and graphs launch on the thread's current device
    model = load_model(Path(config.model), placement, config.model_impl)
    logger.info("%s; %s", placement, model.path)

    block_bytes = model.kv_shape.block_bytes(placement.dtype)
    sizes = choose_sizes(
        config, placement.device.type, free_bytes(placement.device), block_bytes, model.context
    )
    row_bytes = model.text.hidden_size * placement.dtype.itemsize
    make_runner = Runner
    if fault_hooks:
        from foveal_engine.fault_hooks import FaultyRunner, tighten

        make_runner, sizes = FaultyRunner, tighten(sizes, row_bytes)
    logger.info(
        "KV cache %d MiB (%d tokens), encoder cache %d MiB, context %d tokens, %d tokens of work a step",
        sizes.blocks * block_bytes // MIB,
        sizes.blocks * BLOCK_TOKENS,
        sizes.encoder_bytes // MIB,
        sizes.max_model_len,
        sizes.step_budget,
    )
    if config.max_model_len is None and sizes.max_model_len < model.context:
        logger.warning(
            "the model's context is %d tokens; a larger --kv-cache-mb would hold it", model.context
        )

    policy = Policy(
        max_num_seqs=config.max_num_seqs,
        step_budget=sizes.step_budget,
        encoder_row_cost=model.units.flops_per_row / model.flops_per_token if model.units else 0,
        prefix_caching=config.enable_prefix_caching,
    )
    entries = EncoderCache(sizes.encoder_bytes, row_bytes, model.encoder.stages if model.encoder else 0)
    door = Door(
        vocab_size=model.text.vocab_size,
        max_model_len=sizes.max_model_len,
        rows_for=model.units.rows_for if model.units else None,
    )
    scheduler = Scheduler(policy, BlockPool(sizes.blocks), entries)
    techniques = techniques or choose_techniques(model, placement, config.max_num_seqs)
    runner = make_runner(model, placement, sizes.blocks, techniques)
    ready = Ready(
        door.max_model_len, door.vocab_size, sizes.blocks * block_bytes / MIB, sizes.encoder_bytes / MIB
    )
    return Engine(door, scheduler, runner, techniques, ready)
