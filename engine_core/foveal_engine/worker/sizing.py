"""Divide the free memory between the caches, and settle the context length."""

from dataclasses import dataclass

from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, blocks_for
from foveal_shared.config import EngineConfig

MIB = 2**20
MORE_MEMORY = "close other programs, or take a smaller model"
_CONTEXTS = 64  # the default KV cache stops at this many, or at one for each batch slot if that is more
_MOST_ENCODER_SHARE = 0.2


@dataclass(frozen=True)
class Defaults:
    kv_share: float
    encoder_share: float
    step_budget: int


# A GPU is the engine's alone, and what is left of it holds activations. Main memory is everyone's.
DEFAULTS = {"cuda": Defaults(0.7, 0.05, 4096), "cpu": Defaults(0.2, 0.05, 256)}


@dataclass(frozen=True)
class Sizes:
    blocks: int
    max_model_len: int
    encoder_bytes: int
    step_budget: int
    pinned_bytes: int  # what entries that running requests hold may take


def choose_sizes(
    config: EngineConfig,
    device: str,
    free: int,
    block_bytes: int,
    model_context: int,
    item_rows: int = 0,
    row_bytes: int = 0,
) -> Sizes:
    """The context never exceeds the KV cache, so every request that passes the door fits by itself.

    By default the encoder cache holds the largest item, of `item_rows`, as far as the context admits it.
    """
    defaults = DEFAULTS[device]
    # A stated size is held to all that is free: at a restart, the other engines have taken theirs.
    share = free if device == "cuda" else free // config.engines
    context = config.max_model_len or model_context
    if context > model_context:
        raise ValueError(f"--max-model-len is {context}, but this model can be served up to {model_context}")
    if config.kv_cache_mb is None:
        most = max(config.max_num_seqs, _CONTEXTS) * blocks_for(context)
        blocks = min(int(share * defaults.kv_share) // block_bytes, most)
    elif config.kv_cache_mb * MIB > free:
        raise ValueError(
            f"--kv-cache-mb is {config.kv_cache_mb:g}, but only {free // MIB} MiB are free; lower it"
        )
    else:
        blocks = int(config.kv_cache_mb * MIB) // block_bytes
    least = blocks_for(config.max_model_len or 1)
    if least * block_bytes > free or not (blocks or config.kv_cache_mb is not None):
        advice = f"lower --max-model-len, {MORE_MEMORY}" if config.max_model_len else MORE_MEMORY
        raise ValueError(
            f"the model leaves {max(free, 0) // MIB} MiB free, too little for the KV cache; {advice}"
        )
    if blocks < least:
        raise ValueError(
            f"the KV cache holds {blocks * BLOCK_TOKENS} tokens, fewer than one request's "
            f"{least * BLOCK_TOKENS}; raise --kv-cache-mb to {least * block_bytes / MIB:.4g} or more"
            + (", or lower --max-model-len" if config.max_model_len else "")
        )
    context, encoder_mb = min(context, blocks * BLOCK_TOKENS), config.encoder_cache_mb
    item_bytes = min(min(item_rows, context) * row_bytes, share * _MOST_ENCODER_SHARE)
    encoder_bytes = (
        max(share * defaults.encoder_share, item_bytes) if encoder_mb is None else encoder_mb * MIB
    )
    return Sizes(
        blocks=blocks,
        max_model_len=context,
        encoder_bytes=int(encoder_bytes),
        step_budget=config.max_num_batched_tokens or defaults.step_budget,
        pinned_bytes=int(share * _MOST_ENCODER_SHARE),
    )


def most_pinned(sizes: Sizes, unit_bytes: int) -> int:
    """How many requests may run, where each keeps one unit pinned until it ends."""
    return max(sizes.pinned_bytes // unit_bytes, 1)
