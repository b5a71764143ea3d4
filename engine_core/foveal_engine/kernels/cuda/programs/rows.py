"""The Triton kernels that take each row by itself. They read it once, and compute in float32."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def normalize(
    x: tl.tensor,  # [tokens, heads, width]
    weight: tl.tensor,
    bias: tl.tensor,  # `None` for an RMS norm
    out: tl.tensor,
    rows: int,  # tokens times heads
    token_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    is_cell = (row < rows) & (column < WIDTH)
    cells = x + row // HEADS * token_stride + row % HEADS * WIDTH + column
    values = tl.load(cells, mask=is_cell, other=0.0).to(tl.float32)
    gains = tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(is_cell, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps) * gains
    if bias is not None:
        values += tl.load(bias + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), mask=is_cell)


@triton.jit
def turn(
    x: tl.tensor,  # [tokens, heads, size]
    gains: tl.tensor,  # [normed heads, size], or `None`
    cos: tl.tensor,  # [tokens, turned values]
    sin: tl.tensor,
    token_stride: int,
    eps: float,
    NORMED_HEADS: tl.constexpr,
    TURNED_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TURNED: tl.constexpr,
    IN_PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Normalise the first heads of a token, and turn the first values of the first heads, in place.

    A column is two values that turn with each other, or two neighbours beyond those.
    """
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    is_turned = column < TURNED // 2
    if IN_PAIRS:
        first, second = 2 * column, 2 * column + 1
    elif TURNED == SIZE:
        first, second = column, column + SIZE // 2
    else:
        first = tl.where(is_turned, column, 2 * column)
        second = first + tl.where(is_turned, TURNED // 2, 1)
    is_cell = (head < max(NORMED_HEADS, TURNED_HEADS)) & (column < SIZE // 2)
    cells = x + token * token_stride + head * SIZE
    one = tl.load(cells + first, mask=is_cell, other=0.0).to(tl.float32)
    other = tl.load(cells + second, mask=is_cell, other=0.0).to(tl.float32)
    if gains is not None:
        is_normed = is_cell & (head < NORMED_HEADS)
        factor = tl.where(
            is_normed, tl.rsqrt(tl.sum(one * one + other * other, 1)[:, None] / SIZE + eps), 1.0
        )
        one *= factor * tl.load(gains + head * SIZE + first, mask=is_normed, other=1.0)
        other *= factor * tl.load(gains + head * SIZE + second, mask=is_normed, other=1.0)
    cosine = tl.load(cos + token * TURNED + second, mask=is_turned, other=1.0).to(tl.float32)
    sine = tl.load(sin + token * TURNED + second, mask=is_turned, other=0.0).to(tl.float32)
    turns = head < TURNED_HEADS
    one, other = (
        tl.where(turns, one * cosine - other * sine, one),
        tl.where(turns, other * cosine + one * sine, other),
    )
    tl.debug_barrier()  # in a small tile, several threads read each value
    tl.store(cells + first, one.to(x.dtype.element_ty), mask=is_cell)
    tl.store(cells + second, other.to(x.dtype.element_ty), mask=is_cell)


@triton.jit
def gate(
    x: tl.tensor,  # [rows, 2 * width]
    out: tl.tensor,  # [rows, width]
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Activate the first half of a row, and weigh the second half with it."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cells = x + row * (2 * WIDTH) + column
    gates = tl.load(cells, mask=column < WIDTH, other=0.0).to(tl.float32)
    values = tl.load(cells + WIDTH, mask=column < WIDTH, other=0.0) * activated(gates, ACTIVATION)
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), mask=column < WIDTH)


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """SiLU, or else tanh GELU, in which (1 + tanh z) / 2 is the sigmoid of 2z."""
    logit = x if ACTIVATION == "silu" else 1.5957691216057308 * (x + 0.044715 * x * x * x)
    return x / (1 + tl.exp(-logit))


@triton.jit
def multiply_one(
    x: tl.tensor,  # [inputs]
    weight: tl.tensor,  # [outputs, inputs]
    addend: tl.tensor,  # [outputs], or `None`; it may be `out`
    out: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One result of a linear map of a single row."""
    output, total = tl.program_id(0).to(tl.int64), tl.full([DEPTH], 0.0, tl.float32)
    for first in range(0, INPUTS, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        weights = tl.load(weight + output * INPUTS + depth, mask=depth < INPUTS, other=0.0)
        total += weights.to(tl.float32) * tl.load(x + depth, mask=depth < INPUTS, other=0.0).to(tl.float32)
    result = tl.sum(total, 0)
    if addend is not None:
        result += tl.load(addend + output).to(tl.float32)
    tl.store(out + output, result.to(out.dtype.element_ty))
