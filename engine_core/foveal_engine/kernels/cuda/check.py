"""Hold the Triton kernels to the torch path on the device itself, before they serve a request."""

import logging
from collections.abc import Sequence

import torch

from foveal_engine.kernels.attention import KVShape, PagedAttention
from foveal_engine.kernels.cuda.attention import TritonKernels
from foveal_engine.kernels.device import Placement, check_device
from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, blocks_for

logger = logging.getLogger(__name__)

# A chunk is its first position and its count of tokens. A mixed step, and one stream with a long context.
_STEPS = ([(0, 3), (0, 1), (59, 23), (70, 1)], [(300, 1)])
# Against float32, absolute and relative. At 16 bits the kernels round twice: the weights and the result.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2**-8, torch.bfloat16: 2**-5}


def checked_kernels(heads: int, shape: KVShape, placement: Placement) -> TritonKernels | None:
    """`None`, after a warning, if they are missing, do not compile or disagree. This compiles them all."""
    try:
        kernels = TritonKernels(heads, shape, placement)
        for step in _STEPS:
            compare(kernels, heads, shape, placement, step)
    except Exception as error:
        check_device(placement.device)
        logger.warning("serving will be slower, without Triton's attention and CUDA graphs: %r", error)
        return None
    return kernels


def compare(
    kernels: TritonKernels, heads: int, shape: KVShape, placement: Placement, step: Sequence[tuple[int, int]]
) -> None:
    """Raises unless both paths agree on random values, in shuffled blocks among slots full of NaN."""
    generator = torch.Generator().manual_seed(0)
    blocks = 1 + sum(blocks_for(start + count) for start, count in step)
    free = (1 + torch.randperm(blocks - 1, generator=generator)).tolist()
    exact = torch.full((blocks * BLOCK_TOKENS, 2 * shape.heads, shape.head_size), torch.nan)
    chunks = []
    for start, count in step:
        own = [free.pop() for _ in range(blocks_for(start + count))]
        earlier = [own[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in range(start)]
        exact[earlier] = torch.randn(start, *exact.shape[1:], generator=generator)
        chunks.append(Chunk("", start, [0] * count, own, [], None))
    tokens = sum(count for _, count in step)
    new = torch.randn(tokens, heads + 2 * shape.heads, shape.head_size, generator=generator)
    cache, new = (tensor.to(placement.device, placement.dtype) for tensor in (exact, new))
    # Sharp scores: an even average over a long context would be near zero, whatever was read.
    scale = 3 * shape.head_size**-0.5

    query, keys_and_values = new[:, :heads], new[:, heads:]
    oracle = PagedAttention([cache.to(torch.float32, copy=True)], chunks)
    expected = oracle(0, query.float(), keys_and_values.float(), scale)
    got = kernels.attention([cache], chunks)(0, query, keys_and_values, scale).float()
    tolerance = _TOLERANCES[placement.dtype]
    if not torch.allclose(got, expected, tolerance, tolerance):
        raise ArithmeticError(f"the kernels differ from torch by {float((got - expected).abs().max()):.3g}")
