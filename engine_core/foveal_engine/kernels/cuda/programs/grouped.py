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
    matrix: tl.tuple,  # its values, or its codes as int32, its factors and its steps
    output: tl.tensor,  # [columns], int64
    first: tl.tensor,  # input
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,  # `None` for a matrix of floats
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """A tile of a weight, `[columns, DEPTH]`. Past the last input it is finite."""
    if LAYOUT is None:
        depth = first + tl.arange(0, DEPTH)[None, :]
        values = tl.load(matrix[0] + output[:, None] * INPUTS + depth, mask=depth < INPUTS, other=0.0)
    else:
        values = _chunks_at(matrix, output, first, INPUTS, LAYOUT, DEPTH).reshape(output.shape[0], DEPTH)
    return values


@triton.jit
def _chunks_at(
    matrix: tl.tuple,
    outputs: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The same tile by output, chunk, half, word and byte, so that each word and scale is read once."""
    CHUNKS: tl.constexpr = (INPUTS + 31) // 32
    PARTS: tl.constexpr = 2 if LAYOUT.has_minimums else 1
    output, half = outputs[:, None, None, None, None], tl.arange(0, 2)[None, None, :, None, None]
    chunk = (first // 32 + tl.arange(0, DEPTH // 32))[None, :, None, None, None]
    if CHUNKS * 32 % DEPTH:
        chunk = tl.minimum(chunk, CHUNKS - 1)
    place = chunk * 32 + half * 16 if LAYOUT.group < 32 else chunk * 32
    factor = (
        matrix[1] + (output * ((CHUNKS * 32 + LAYOUT.span - 1) // LAYOUT.span) + place // LAYOUT.span) * PARTS
    )
    scale = tl.load(factor).to(tl.float32)
    minimum = tl.load(factor + 1).to(tl.float32) if LAYOUT.has_minimums else 0.0
    if LAYOUT.has_steps:
        step = matrix[2] + (output * (CHUNKS * 32 // LAYOUT.group) + place // LAYOUT.group) * PARTS
        scale *= tl.load(step).to(tl.float32)
        if LAYOUT.has_minimums:
            minimum *= tl.load(step + 1).to(tl.float32)
    return scale * _codes_at(matrix[0] + (output * CHUNKS + chunk) * LAYOUT.bits, half, LAYOUT) - minimum


@triton.jit
def _codes_at(words: tl.tensor, half: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The chunks' codes as floats, less the layout's zero."""
    word, shift = tl.arange(0, 4)[None, None, None, :, None], 8 * tl.arange(0, 4)[None, None, None, None, :]
    place = 0  # of a code's lowest bit
    if LAYOUT.bits == 8:
        code = tl.load(words + 4 * half + word) >> shift & 255
    elif LAYOUT.bits == 4 and LAYOUT.coding == 0:  # one shift serves four codes
        place = shift % 16 + 4 * half
        code = tl.load(words + word) >> shift // 16 * 16 & 15 << place
    else:
        code = tl.load(words + word) >> (shift + 4 * half) & 15
        if LAYOUT.bits == 5:
            code |= (tl.load(words + 4) >> (shift + 4 * half + word) & 1) << 4
        if LAYOUT.bits == 6:
            code |= (tl.load(words + 4 + half) >> (shift + 2 * word) & 3) << 4
    if LAYOUT.coding == 1:  # levels
        four = tl.where(code < 8, tl.where(code < 4, _FIRST, _SECOND), tl.where(code < 12, _THIRD, _FOURTH))
        code = four >> (code % 4 * 8) & 255
    if LAYOUT.coding == 2:  # E4M3, by way of float16, since GPUs before Ada have no such type
        bits = ((code & 127) << 7 | (code & 128) << 8).to(tl.uint16)
        value = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:  # A conversion is slow, so the code joins a float in which its lowest bit is worth 1.
        power = tl.full([1, 1, 1, 1, 1], 150, tl.int32) - place << 23
        value = (code | power).to(tl.float32, bitcast=True) - (
            power.to(tl.float32, bitcast=True) + LAYOUT.zero
        )
    return value


@triton.jit(do_not_specialize=["outputs"])
def multiply_row(
    x: tl.tensor,  # [rows, inputs]
    matrix: tl.tuple,
    out: tl.tensor,  # [rows, outputs]
    outputs: int,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Some of one row's results, without tensor cores. The weights never leave the registers."""
    row, column = tl.program_id(1), (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    total = tl.full([COLUMNS, DEPTH // 32], 0.0, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        inputs = tl.load(x + row * INPUTS + depth, mask=depth < INPUTS, other=0.0)
        weights = _chunks_at(matrix, tl.minimum(column, outputs - 1), first, INPUTS, LAYOUT, DEPTH)
        products = weights * inputs.reshape(1, DEPTH // 32, 2, 4, 4).to(tl.float32)
        total += tl.sum(tl.sum(tl.sum(products, 4), 3), 2)
    tl.store(out + row * outputs + column, tl.sum(total, 1).to(out.dtype.element_ty), mask=column < outputs)


@triton.jit(do_not_specialize=["rows", "outputs"])
def multiply(
    x: tl.tensor,  # [rows, inputs]
    matrix: tl.tuple,
    out: tl.tensor,  # [splits, rows, outputs]
    rows: int,
    outputs: int,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One tile of a linear map's result, over one split of the inputs.

    The weights are the left factor, since a tensor core's tile is tall and the rows are few.
    """
    row, split = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64), tl.program_id(2)
    column = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    total = tl.full([COLUMNS, ROWS], 0.0, tl.float32)
    for turn in range(split, (INPUTS + DEPTH - 1) // DEPTH, tl.num_programs(2)):
        depth = turn * DEPTH + tl.arange(0, DEPTH)[None, :]
        is_input = (row[:, None] < rows) & (depth < INPUTS)
        inputs = tl.load(x + row[:, None] * INPUTS + depth, mask=is_input, other=0.0)
        weights = weights_at(matrix, tl.minimum(column, outputs - 1), turn * DEPTH, INPUTS, LAYOUT, DEPTH)
        total = tl.dot(weights.to(inputs.dtype), tl.trans(inputs), total, input_precision="ieee")
    is_cell = (row[None, :] < rows) & (column[:, None] < outputs)
    tl.store(out + (split * rows + row[None, :]) * outputs + column[:, None], total, mask=is_cell)


@triton.jit(do_not_specialize=["origin", "outputs"])
def widen(
    matrix: tl.tuple,
    out: tl.tensor,  # [outputs from `origin` on, inputs]
    origin: int,
    outputs: int,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write one tile of a weight as floats."""
    first, column = (
        tl.program_id(1) * DEPTH,
        (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64),
    )
    weights = weights_at(matrix, origin + tl.minimum(column, outputs - 1), first, INPUTS, LAYOUT, DEPTH)
    depth = first + tl.arange(0, DEPTH)[None, :]
    is_cell = (column[:, None] < outputs) & (depth < INPUTS)
    tl.store(out + column[:, None] * INPUTS + depth, weights.to(out.dtype.element_ty), mask=is_cell)
