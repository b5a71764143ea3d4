"""Divide the free memory between the caches, and settle the context length."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context

from foveal_engine.scheduler.cache.groups import FullAttention, Group
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, blocks_for
from foveal_engine.scheduler.cache.states import FEWEST_SLOTS
from foveal_engine.scheduler.snapshots import MOST_BRANCHES, regular_interval
from foveal_shared.config import EngineConfig

MIB = 2**20
MORE_MEMORY = "close other programs, or take a smaller model"
_CONTEXTS = 64  # the default KV cache stops at this many, or at one for each batch slot if that is more
_MOST_ENCODER_SHARE = 0.2
_FLOPS_BESIDE_STREAMS = 2e10  # for each thread: about a tenth of a second
_FEWEST_BESIDE_STREAMS = 32  # with fewer tokens, reading the weights takes longer than using them


@dataclass(frozen=True)
class Defaults:
    kv_share: float
    encoder_share: float
    step_budget: int
    state_share: float = 0  # what a model with recurrent states adds to `kv_share`


# The engine has a GPU to itself, and the rest of it holds activations. Main memory is shared with others.
DEFAULTS = {"cuda": Defaults(0.7, 0.05, 4096), "cpu": Defaults(0.2, 0.05, 256, 0.15)}


@dataclass(frozen=True)
class Sizes:
    blocks: int
    max_model_len: int
    encoder_bytes: int
    step_budget: int
    pinned_bytes: int  # what entries that running requests hold may take
    state_slots: int = 0


def choose_sizes(
    config: EngineConfig,
    device: str,
    free: int,
    block_bytes: int,
    model_context: int,
    item_rows: int = 0,
    row_bytes: int = 0,
    groups: Sequence[Group] = (FullAttention((0,)),),
    whole_span: int = 0,
    state_bytes: int = 0,
) -> Sizes:
    """Size the caches, and shorten the context until one request of that length fits the KV cache alone.

    By default the encoder cache holds the largest item, of `item_rows`, as far as the context admits it.
    A chunk may exceed the step's budget by `whole_span` tokens, where a span cannot be cut.
    The slots of recurrent states, of `state_bytes` each, are part of the KV cache.
    """
    defaults = DEFAULTS[device]
    step_budget = config.max_num_batched_tokens or defaults.step_budget

    def blocks_needed(tokens: int) -> int:
        return sum(group.most_blocks(tokens, step_budget + whole_span) for group in groups)

    # Only the defaults are divided among engines. A restart states its sizes, and the others hold theirs.
    share = free if device == "cuda" else free // config.engines
    context = config.max_model_len or model_context
    if context > model_context:
        raise ValueError(f"--max-model-len is {context}, but this model can be served up to {model_context}")
    if config.kv_cache_mb is None:
        most = max(config.max_num_seqs, _CONTEXTS) * len(groups) * blocks_for(context)
        room = min(
            int(share * (defaults.kv_share + defaults.state_share * bool(state_bytes))),
            most * block_bytes + _useful_slots(config, most, block_bytes, state_bytes) * state_bytes,
        )
    elif config.kv_cache_mb * MIB > free:
        raise ValueError(
            f"--kv-cache-mb is {config.kv_cache_mb:g}, but only {free // MIB} MiB are free; lower it"
        )
    else:
        room = int(config.kv_cache_mb * MIB)
    least, slots = blocks_needed(config.max_model_len or 1), 0
    if state_bytes:  # they take up to half, and leave what a stated context needs
        spare = min(room // 2, room - least * block_bytes) // state_bytes
        useful = _useful_slots(config, room // block_bytes, block_bytes, state_bytes)
        slots = max(min(spare, useful), FEWEST_SLOTS)
    blocks = max(room - slots * state_bytes, 0) // block_bytes
    least_bytes = least * block_bytes + FEWEST_SLOTS * state_bytes
    longest = bisect_right(range(1, context + 1), blocks, key=blocks_needed)
    if least_bytes > free or not (longest or config.kv_cache_mb is not None):
        advice = f"lower --max-model-len, {MORE_MEMORY}" if config.max_model_len else MORE_MEMORY
        raise ValueError(
            f"the model leaves {max(free, 0) // MIB} MiB free, too little for the KV cache; {advice}"
        )
    if blocks < least:
        raise ValueError(
            f"the KV cache holds {longest} tokens, fewer than one request's "
            f"{blocks_for(config.max_model_len or 1) * BLOCK_TOKENS}; "
            f"raise --kv-cache-mb to {_rounded_up(least_bytes / MIB):g} or more"
            + (", or lower --max-model-len" if config.max_model_len else "")
        )
    context, encoder_mb = longest, config.encoder_cache_mb
    item_bytes = min(min(item_rows, context) * row_bytes, share * _MOST_ENCODER_SHARE)
    encoder_bytes = (
        max(share * defaults.encoder_share, item_bytes) if encoder_mb is None else encoder_mb * MIB
    )
    return Sizes(
        blocks=blocks,
        max_model_len=context,
        encoder_bytes=int(encoder_bytes),
        step_budget=step_budget,
        pinned_bytes=int(share * _MOST_ENCODER_SHARE),
        state_slots=slots,
    )


def within_utilization(config: EngineConfig, free: int, held: int, total: int) -> int:
    """The bytes of a GPU that are free for an engine which holds `held` already."""
    if config.gpu_memory_utilization is None:
        return free
    allowed = int(config.gpu_memory_utilization * total)
    if held >= allowed:
        raise ValueError(
            f"--gpu-memory-utilization {config.gpu_memory_utilization:g} allows {allowed // MIB} MiB, "
            f"but the model takes {held // MIB} MiB; raise it"
        )
    return min(free, allowed - held)


def budget_beside_streams(config: EngineConfig, device: str, threads: int, token_flops: float) -> int | None:
    """The tokens of prefill that a step takes by default on a CPU, while streams wait for it."""
    if device != "cpu" or config.max_num_batched_tokens:
        return None
    return max(int(threads * _FLOPS_BESIDE_STREAMS / token_flops), _FEWEST_BESIDE_STREAMS)


def _useful_slots(config: EngineConfig, blocks: int, block_bytes: int, state_bytes: int) -> int:
    """Slots for the branches of every running request, and for regular snapshots of so many blocks."""
    return MOST_BRANCHES * config.max_num_seqs + blocks // regular_interval(state_bytes, block_bytes)


def _rounded_up(number: float) -> float:
    """To four digits, so that advice which names it is enough."""
    return float(Context(4, ROUND_CEILING).create_decimal_from_float(number))


def most_pinned(sizes: Sizes, unit_bytes: int) -> int:
    """How many requests may run, where each keeps one unit pinned until it ends."""
    return max(sizes.pinned_bytes // unit_bytes, 1)
