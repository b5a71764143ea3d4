"""Compare the Triton kernels with the torch path, on the device that they are about to serve on."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count as count_from

import torch
from torch import Tensor

from foveal_engine.kernels.attention import PagedAttention
from foveal_engine.kernels.cuda import experts
from foveal_engine.kernels.cuda.attention import TritonKernels
from foveal_engine.kernels.device import Placement, check_device
from foveal_engine.kernels.kv_cache import KVCache, KVShape, KVSpec
from foveal_engine.kernels.specs import ConvolutionSpec, DeltaSpec, ExpertsSpec, OperatorSpec
from foveal_engine.kernels.tables import first_visible
from foveal_engine.scheduler.batch import NO_STATE, Chunk, Feed
from foveal_engine.scheduler.cache.encoder import Entry
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, blocks_for
from foveal_shared.keys import UnitKey
from foveal_shared.messages import Unit

logger = logging.getLogger(__name__)

StepShape = Sequence[tuple[int, int]]  # each chunk's first position and its count of tokens

_MIXED, _LONG = [(0, 3), (0, 1), (59, 23), (70, 1)], [(300, 1)]
_WINDOW = 50  # stands in for the model's, so that these short contexts pass it
_SPARE_EXPERTS = 3  # beyond those that a row chooses. All of a model's would take gigabytes.
_MARGIN = 16  # values on either side of a kernel's memory, which it must leave alone
# Against float32, absolute and relative. At 16 bits the kernels round twice: inside, and the result.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2**-8, torch.bfloat16: 2**-5}


def checked_kernels(
    heads: int,
    shape: KVShape,
    placement: Placement,
    both_ways: bool = False,
    operators: Iterable[OperatorSpec] = (),
) -> TritonKernels | None:
    """Compile and check the kernels. If they are missing or wrong, warn and return `None`."""
    layers = dict.fromkeys(replace(spec, window=spec.window and _WINDOW) for spec in shape.attention)
    try:
        kernels = TritonKernels(heads, placement)
        for step in (_MIXED, _LONG):
            compare_attention(kernels, heads, KVShape(tuple(layers)), placement, step, both_ways)
        for spec in operators:
            if isinstance(spec, ExpertsSpec):
                few = replace(spec, count=min(spec.count, spec.top + _SPARE_EXPERTS))
                for rows in (3, experts.FEW_ROWS * few.count // few.top + 1):  # narrow tiles, and wide ones
                    compare_experts(few, placement, rows)
            else:
                for step in (_MIXED, _LONG):
                    compare_states(kernels, spec, placement, step)
    except Exception as error:
        check_device(placement.device)
        logger.warning("serving will be slower, without Triton's kernels and CUDA graphs: %r", error)
        return None
    return kernels


def compare_attention(
    kernels: TritonKernels,
    heads: int,
    shape: KVShape,
    placement: Placement,
    step: StepShape,
    both_ways: bool = False,
) -> None:
    """Raise unless both paths agree in each layer on random values, in shuffled blocks among NaN.

    With `both_ways`, all but the first and the last token of a chunk are a span.
    """
    generator = torch.Generator().manual_seed(0)
    blocks = 1 + len(shape.groups) * sum(blocks_for(start + count) for start, count in step)
    free = (1 + torch.randperm(blocks - 1, generator=generator)).tolist()
    chunks = []
    for start, count in step:
        tables = [[free.pop() for _ in range(blocks_for(start + count))] for _ in shape.groups]
        feeds = [Feed(Entry(Unit(UnitKey(b""), count - 2), None), 0, 1, count - 2)] if count > 2 else []
        chunks.append(Chunk("", start, [0] * count, tables, feeds))
    cache, wide = (
        KVCache(shape, blocks, replace(placement, dtype=d)) for d in (placement.dtype, torch.float32)
    )
    ours = kernels.attention(cache, chunks, both_ways=both_ways)
    plain = PagedAttention(wide, chunks, both_ways=both_ways)
    for layer, spec in enumerate(shape.attention):
        earlier = [
            chunk.tables[cache.kinds[layer].group][p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS
            for chunk in chunks
            for p in range(first_visible(chunk, spec.window), chunk.start)
        ]
        cache.memory.fill_(torch.nan)
        cache[layer][earlier] = _random(generator, placement, len(earlier), 2 * spec.heads, spec.head_size)
        wide.memory.copy_(cache.memory)
        new = _random(generator, placement, len(ours.positions), heads + 2 * spec.heads, spec.head_size)
        query, keys_and_values = new[:, :heads], new[:, heads:]
        # Sharp scores: an even average over a long context would be near zero, whatever was read.
        scale = 3 * spec.head_size**-0.5
        expected = plain(layer, query.float(), keys_and_values.float(), scale)
        expect_close("attention", ours(layer, query, keys_and_values, scale), expected)


def compare_states(
    kernels: TritonKernels, spec: ConvolutionSpec | DeltaSpec, placement: Placement, step: StepShape
) -> None:
    """Raise unless both paths give the same rows and leave the same values in every slot.

    A chunk that does not start at 0 has a state. Each saves after its second token, and where blocks end.
    """
    generator, slots, chunks = torch.Generator().manual_seed(0), count_from(1), []
    for start, count in step:
        counts = [n for n in range(1, count + 1) if n in (2, count) or (start + n) % BLOCK_TOKENS == 0]
        saves = [(n, next(slots)) for n in counts]
        table = [0] * blocks_for(start + count)
        chunks.append(
            Chunk("", start, [0] * count, [table], state=next(slots) if start else NO_STATE, saves=saves)
        )
    # The torch path runs on the CPU, since cuDNN may round float32 to TF32.
    tokens, host = sum(count for _, count in step), Placement(torch.device("cpu"), torch.float32)
    random, device = partial(_random, generator, host), placement.device
    shape, used = KVShape((KVSpec(1, 1),), (_MARGIN, spec.state_size, _MARGIN)), next(slots)
    cache, twin = KVCache(shape, 1, placement, used), KVCache(shape, 1, host, used)
    cache.states.copy_(twin.states.normal_(generator=generator))
    ours, plain = kernels.attention(cache, chunks).states, PagedAttention(twin, chunks).states
    if isinstance(spec, ConvolutionSpec):
        name, got = "the convolution", _random(generator, placement, tokens, spec.channels + _MARGIN)
        expected = got.to(host.device, host.dtype, copy=True)
        weight, bias = random(spec.taps, spec.channels), random(spec.channels)
        for backend, x in ((ours, got), (plain, expected)):
            backend.convolve(1, x[:, : spec.channels], weight.to(x.device), bias.to(x.device), spec.with_silu)
    else:
        name = "the delta rule"
        query, key = torch.nn.functional.normalize(random(2, tokens, spec.key_heads, spec.key_size), dim=-1)
        strength, decay = random(2, tokens, spec.heads).sigmoid()
        inputs = query, key, random(tokens, spec.heads, spec.size), strength, -decay / 8
        got = ours.delta_rule(1, *(part.to(device) for part in inputs))
        expected = plain.delta_rule(1, *inputs)
    expect_close(name, got.cpu(), expected)
    expect_close(f"the state of {name}", cache.states.cpu(), twin.states)


def compare_experts(spec: ExpertsSpec, placement: Placement, rows: int) -> None:
    """Raise unless the kernels give the sums that float32 does. An expert that no row chooses is NaN."""
    generator = torch.Generator(placement.device).manual_seed(0)
    random = partial(_random, generator, placement)
    x, logits = random(rows, spec.width), random(rows, spec.count).float()
    logits[:, 0] = -torch.inf if spec.top < spec.count else 0
    weights, chosen = logits.softmax(1).topk(spec.top)
    up = random(spec.count, 2 * spec.middle, spec.width).mul_(spec.width**-0.5)
    down = random(spec.count, spec.width, spec.middle).mul_(spec.middle**-0.5)
    expected = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(spec.count):
        if (is_chosen := chosen == expert).any():
            gate, values = (x.float() @ up[expert].float().T).chunk(2, 1)
            results = spec.activate(gate) * values @ down[expert].float().T
            expected += (weights * is_chosen).sum(1, keepdim=True) * results
        else:
            up[expert] = down[expert] = torch.nan
    got = experts.mix(x, chosen, weights, up.flatten(0, 1), down.flatten(0, 1), spec.activation)
    expect_close("the sum of experts", got, expected)


def _random(generator: torch.Generator, placement: Placement, *shape: int) -> Tensor:
    values = torch.randn(shape, generator=generator, device=generator.device)
    return values.to(placement.device, placement.dtype)


def expect_close(name: str, got: Tensor, expected: Tensor) -> None:
    tolerance = _TOLERANCES[got.dtype]
    if not torch.allclose(got.float(), expected, tolerance, tolerance):
        raise ArithmeticError(f"{name} differs from torch by {float((got - expected).abs().max()):.3g}")
