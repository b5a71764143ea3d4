"""Compare the Triton kernels with the torch path on the device itself, before they serve a request."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.cuda.attention import TritonKernels
from foveal_engine.kernels.device import Placement, check_device
from foveal_engine.kernels.kv_cache import KVCache, KVShape
from foveal_engine.kernels.tables import first_visible
from foveal_engine.scheduler.batch import Chunk, Feed
from foveal_engine.scheduler.cache.encoder import Entry
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, blocks_for
from foveal_shared.keys import UnitKey
from foveal_shared.messages import Unit

logger = logging.getLogger(__name__)

# A chunk is its first position and its count of tokens. A mixed step, and one stream with a long context.
_STEPS = ([(0, 3), (0, 1), (59, 23), (70, 1)], [(300, 1)])
_WINDOW = 50  # stands in for the model's, so that these short contexts pass it
# Against float32, absolute and relative. At 16 bits the kernels round twice: the weights and the result.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2**-8, torch.bfloat16: 2**-5}


def checked_kernels(
    heads: int, shape: KVShape, placement: Placement, both_ways: bool = False
) -> TritonKernels | None:
    """Compile and check the kernels. If they are missing or wrong, warn and return `None`."""
    try:
        kernels = TritonKernels(heads, shape, placement)
        for step in _STEPS:
            for window in {_WINDOW if window else None for window in shape.windows}:
                compare(kernels, heads, shape, placement, step, window, both_ways)
    except Exception as error:
        check_device(placement.device)
        logger.warning("serving will be slower, without Triton's attention and CUDA graphs: %r", error)
        return None
    return kernels


def compare(
    kernels: TritonKernels,
    heads: int,
    shape: KVShape,
    placement: Placement,
    step: Sequence[tuple[int, int]],
    window: int | None = None,
    both_ways: bool = False,
) -> None:
    """Raise unless both paths agree on random values, in shuffled blocks among slots full of NaN.

    With `both_ways`, all but the first and the last token of a chunk are a span.
    """
    generator, spec = torch.Generator().manual_seed(0), shape.attention[0]
    blocks = 1 + sum(blocks_for(start + count) for start, count in step)
    free = (1 + torch.randperm(blocks - 1, generator=generator)).tolist()
    values = torch.full((blocks * BLOCK_TOKENS, 2 * spec.heads, spec.head_size), torch.nan)
    chunks = []
    for start, count in step:
        table = [free.pop() for _ in range(blocks_for(start + count))]
        feeds = [Feed(Entry(Unit(UnitKey(b""), count - 2), None), 0, 1, count - 2)] if count > 2 else []
        chunks.append(Chunk("", start, [0] * count, [table], feeds))
        visible = range(first_visible(chunks[-1], window), start)
        earlier = [table[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in visible]
        values[earlier] = torch.randn(len(earlier), *values.shape[1:], generator=generator)
    tokens = sum(count for _, count in step)
    new = torch.randn(tokens, heads + 2 * spec.heads, spec.head_size, generator=generator)
    new = new.to(placement.device, placement.dtype)
    query, keys_and_values = new[:, :heads], new[:, heads:]
    # Sharp scores: an even average over a long context would be near zero, whatever was read.
    scale = 3 * spec.head_size**-0.5

    one_layer = KVShape((replace(spec, window=window),))
    cache, wide = (
        KVCache(one_layer, blocks, replace(placement, dtype=d)) for d in (placement.dtype, torch.float32)
    )
    wide[0].copy_(cache[0].copy_(values))
    expected = PagedAttention(wide, chunks, both_ways=both_ways)(
        0, query.float(), keys_and_values.float(), scale
    )
    got = kernels.attention(cache, chunks, both_ways=both_ways)(0, query, keys_and_values, scale).float()
    tolerance = _TOLERANCES[placement.dtype]
    if not torch.allclose(got, expected, tolerance, tolerance):
        raise ArithmeticError(f"the kernels differ from torch by {float((got - expected).abs().max()):.3g}")
