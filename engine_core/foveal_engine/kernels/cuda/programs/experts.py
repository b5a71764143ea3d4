"""The Triton kernels of routed experts.

A pair is one row and one of its experts, numbered `row * top + rank`.
"""

import triton
import triton.language as tl

from foveal_engine.kernels.cuda.programs.grouped import weights_at
from foveal_engine.kernels.cuda.programs.rows import activated


@triton.jit(do_not_specialize=["pairs", "rows"])
def gather(
    chosen: tl.tensor,  # [pairs]
    members: tl.tensor,  # [experts, rows]
    counts: tl.tensor,  # [experts]
    pairs: int,
    rows: int,
    PAIRS: tl.constexpr,
) -> None:
    """List and count the pairs of one expert, looking at `PAIRS` of them at a time."""
    expert, found = tl.program_id(0), tl.full([], 0, tl.int32)
    for first in range(0, pairs, PAIRS):
        pair = first + tl.arange(0, PAIRS)
        is_member = tl.load(chosen + pair, mask=pair < pairs, other=-1) == expert
        ones = is_member.to(tl.int32)
        tl.store(members + expert * rows + found + tl.cumsum(ones, 0) - 1, pair, mask=is_member)
        found += tl.sum(ones, 0)
    tl.store(counts + expert, found)


@triton.jit(do_not_specialize=["experts", "rows"])
def multiply(
    x: tl.tensor,  # [rows, inputs] with an activation, and [pairs, inputs] without
    matrices: tl.tuple,  # [experts, outputs, inputs]; with an activation, gates come first
    weights: tl.tensor,  # [pairs]
    out: tl.tensor,  # [pairs, outputs]
    members: tl.tensor,
    counts: tl.tensor,
    experts: int,
    rows: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    TOP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    MOST_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Some outputs for a tile of one expert's pairs: gated if there is an activation, and else weighted.

    The host does not know the counts. It launches the most tiles that there can be, and each finds its own
    expert. Those past the last one read no matrix.
    """
    tile, each = tl.program_id(1), tl.arange(0, MOST_EXPERTS)
    tiles = (tl.load(counts + each, mask=each < experts, other=0) + ROWS - 1) // ROWS
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0).to(tl.int64)
    if expert >= experts:
        return
    place = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    column, own = columns[None, :], tl.minimum(columns, OUTPUTS - 1)
    is_pair, is_column = place < tl.load(counts + expert), column < OUTPUTS
    pair = tl.load(members + expert * rows + place, mask=is_pair, other=0).to(tl.int64)
    if ACTIVATION is None:
        inputs_at, output = x + pair * INPUTS, expert * OUTPUTS + own
    else:
        inputs_at, output = x + pair // TOP * INPUTS, (2 * expert + 1) * OUTPUTS + own

    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    gate = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        inputs = tl.load(inputs_at + depth[None, :], mask=is_pair & (depth[None, :] < INPUTS), other=0.0)
        matrix = weights_at(matrices, output, first, INPUTS, LAYOUT, DEPTH)
        total = tl.dot(inputs, tl.trans(matrix.to(inputs.dtype)), total, input_precision="ieee")
        if ACTIVATION is not None:
            matrix = weights_at(matrices, output - OUTPUTS, first, INPUTS, LAYOUT, DEPTH)
            gate = tl.dot(inputs, tl.trans(matrix.to(inputs.dtype)), gate, input_precision="ieee")

    if ACTIVATION is None:
        total *= tl.load(weights + pair, mask=is_pair, other=0.0)
    else:
        total *= activated(gate, ACTIVATION)
    tl.store(out + pair * OUTPUTS + column, total.to(out.dtype.element_ty), mask=is_pair & is_column)
