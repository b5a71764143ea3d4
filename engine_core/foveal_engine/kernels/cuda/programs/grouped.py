"""The Triton kernels that read quantised weights, as `kernels/grouped.py` lays them out."""

import triton
import triton.language as tl

from foveal_engine.kernels.grouped import LEVELS

# The levels, four to a word, since a kernel has no table of its own.
_FIRST, _SECOND, _THIRD, _FOURTH = (
    tl.constexpr(int.from_bytes(bytes(LEVELS[at : at + 4]), "little", signed=True)) for at in (0, 4, 8, 12)
)


@triton.jit
def weights_at(
    matrix: tl.tuple,  # its values, or its codes, factors and steps
    output: tl.tensor,  # [1, columns], int64
    depth: tl.tensor,  # [inputs, 1]
    mask: tl.tensor,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,  # `None` for a matrix of floats
) -> tl.tensor:
    """A tile of a weight, which is zero outside the mask."""
    if LAYOUT is None:
        values = tl.load(matrix[0] + output * INPUTS + depth, mask=mask, other=0.0)
    else:
        whole: tl.constexpr = (INPUTS + 31) // 32 * 32
        parts: tl.constexpr = 2 if LAYOUT.has_minimums else 1
        at = matrix[1] + (output * ((whole + LAYOUT.span - 1) // LAYOUT.span) + depth // LAYOUT.span) * parts
        scale = tl.load(at, mask=mask, other=0.0).to(tl.float32)
        if LAYOUT.has_steps:
            step = matrix[2] + (output * (whole // LAYOUT.group) + depth // LAYOUT.group) * parts
            scale *= tl.load(step, mask=mask, other=0).to(tl.float32)
        codes = _codes_at(matrix[0] + output * (whole * LAYOUT.bits // 8), depth, mask, LAYOUT)
        values = scale * (codes - LAYOUT.zero)
        if LAYOUT.has_minimums:
            minimum = tl.load(at + 1, mask=mask, other=0.0).to(tl.float32)
            if LAYOUT.has_steps:
                minimum *= tl.load(step + 1, mask=mask, other=0).to(tl.float32)
            values -= minimum
    return values


@triton.jit
def _codes_at(row: tl.tensor, depth: tl.tensor, mask: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT.bits == 8:
        code = tl.load(row + depth, mask=mask, other=0).to(tl.int32)
    else:
        chunk, place = row + depth // 32 * (4 * LAYOUT.bits), depth % 32
        code = tl.load(chunk + place % 16, mask=mask, other=0).to(tl.int32) >> (place // 16 * 4) & 15
        if LAYOUT.bits == 5:
            tops = tl.load(chunk + 16 + place % 4, mask=mask, other=0).to(tl.int32)
            code |= (tops >> (place // 4) & 1) << 4
        if LAYOUT.bits == 6:
            tops = tl.load(chunk + 16 + place // 16 * 4 + place % 4, mask=mask, other=0).to(tl.int32)
            code |= (tops >> (place % 16 // 4 * 2) & 3) << 4
    if LAYOUT.coding == 1:  # levels
        four = tl.where(code < 8, tl.where(code < 4, _FIRST, _SECOND), tl.where(code < 12, _THIRD, _FOURTH))
        code = four >> (code % 4 * 8) & 255
    if LAYOUT.coding == 2:  # E4M3, by way of float16, since GPUs before Ada have no such type
        bits = ((code & 127) << 7 | (code & 128) << 8).to(tl.uint16)
        value = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        value = code.to(tl.float32)
    return value


@triton.jit(do_not_specialize=["rows", "outputs"])
def multiply(
    x: tl.tensor,  # [rows, inputs]
    matrix: tl.tuple,
    out: tl.tensor,  # [rows, outputs]
    rows: int,
    outputs: int,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One tile of a linear map's result."""
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        is_input = (row < rows) & (depth[None, :] < INPUTS)
        inputs = tl.load(x + row * INPUTS + depth[None, :], mask=is_input, other=0.0)
        is_cell = (column < outputs) & (depth[:, None] < INPUTS)
        weights = weights_at(matrix, column, depth[:, None], is_cell, INPUTS, LAYOUT)
        total = tl.dot(inputs, weights.to(inputs.dtype), total, input_precision="ieee")
    tl.store(
        out + row * outputs + column, total.to(out.dtype.element_ty), mask=(row < rows) & (column < outputs)
    )
