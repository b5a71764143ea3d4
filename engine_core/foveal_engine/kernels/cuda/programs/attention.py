"""The Triton kernels of paged attention."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)  # a GPU's own exponential has the base 2


@triton.jit(do_not_specialize=["tiles", "used", "blocks", "ends", "wanted", "window", "causal"])
def attend(
    query: tl.tensor,  # [tokens, heads, head size]
    cache: tl.tensor,  # [slots, key heads then value heads, head size]
    out: tl.tensor,  # [tokens, heads, head size]
    parts: tl.tensor,  # [tokens, heads, splits, head size + 1]
    tiles: tl.tensor,
    used: tl.tensor,
    blocks: tl.tensor,
    ends: tl.tensor,
    wanted: int,  # programs for each key head
    window: int,
    causal: int,  # if not 0, no token sees a later one, whatever `ends` says
    token_stride: int,
    head_stride: int,
    slot_stride: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """One tile, one key head and one split of the context, `KEYS` positions at a time.

    A row is one query head of one token, so a key is read once for its whole group. Where there are
    several splits, each leaves its own result and the log of its weight for `merge`.
    """
    splits = _splits(used, wanted, MOST_SPLITS)
    # A prompt's last tiles have the most keys, so they start first.
    tile = tl.load(used).to(tl.int32) - 1 - tl.program_id(1) // splits
    kv_head, split = tl.program_id(0), tl.program_id(1) % splits
    if tile < 0:
        return
    first_row = tl.load(tiles + 4 * tile)
    start = tl.load(tiles + 4 * tile + 1).to(tl.int32)
    end = tl.load(tiles + 4 * tile + 2).to(tl.int32)
    table = blocks + tl.load(tiles + 4 * tile + 3)

    token = tl.arange(0, ROWS) // GROUP
    head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    column = tl.arange(0, WIDTH)[None, :]
    is_row = start + token < end
    is_cell = is_row[:, None] & (column < HEAD_SIZE)
    query_rows = query + (first_row + token) * token_stride + head.to(tl.int64) * head_stride
    queries = tl.load(query_rows[:, None] + column, mask=is_cell, other=0.0)

    # A row sees the positions from its `row_start` up to its `row_end`, and the tile reads all of those.
    row_start = start + token + 1 - window
    row_end = tl.load(ends + first_row + token, mask=is_row, other=0).to(tl.int32)
    row_end = tl.where(causal != 0, tl.minimum(row_end, start + token + 1), row_end)
    oldest, newest = tl.maximum(start + 1 - window, 0), tl.max(row_end, 0)
    share = ((newest - oldest + KEYS - 1) // KEYS + splits - 1) // splits * KEYS
    stop = tl.minimum(oldest + (split + 1) * share, newest)
    # The start is finite, since a row may see no key of a round, and -inf less -inf is NaN.
    peak = tl.full([ROWS], -1e30, tl.float32)
    weight = tl.full([ROWS], 0.0, tl.float32)
    total = tl.full([ROWS, WIDTH], 0.0, tl.float32)
    for first in range(oldest + split * share, stop, KEYS):
        position = first + tl.arange(0, KEYS)
        block = tl.load(table + position // BLOCK_TOKENS, mask=position < stop, other=0)
        slot = block * BLOCK_TOKENS + position % BLOCK_TOKENS
        cells = cache + slot[:, None] * slot_stride + kv_head * HEAD_SIZE + column
        is_written = (position[:, None] < stop) & (column < HEAD_SIZE)
        keys = tl.load(cells, mask=is_written, other=0.0)
        values = tl.load(cells + KV_HEADS * HEAD_SIZE, mask=is_written, other=0.0)

        # Without "ieee", float32 operands would be rounded to TF32.
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (scale * LOG2_E)
        is_visible = (position[None, :] >= row_start[:, None]) & (position[None, :] < row_end[:, None])
        scores = tl.where(is_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        weight = weight * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
        peak = new_peak

    # The peak's own key weighs 1. Only a split past the end has less, and `merge` gives that no weight.
    weight = tl.where(weight == 0.0, 1.0, weight)
    result = total / weight[:, None]
    number = (first_row + token) * (KV_HEADS * GROUP) + head
    if splits > 1:
        part = parts + (number * splits + split) * (HEAD_SIZE + 1)
        tl.store(part[:, None] + column, result, mask=is_cell)
        tl.store(part + HEAD_SIZE, peak + tl.log2(weight), mask=is_row)
    else:
        tl.store(out + number[:, None] * HEAD_SIZE + column, result.to(out.dtype.element_ty), mask=is_cell)


@triton.jit
def _splits(used: tl.tensor, wanted: int, MOST_SPLITS: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(wanted // tl.load(used).to(tl.int32), 1), MOST_SPLITS)


@triton.jit(do_not_specialize=["used", "wanted"])
def merge(
    parts: tl.tensor,  # [tokens, heads, splits, head size + 1]
    out: tl.tensor,  # [tokens, heads, head size]
    used: tl.tensor,
    wanted: int,
    HEAD_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    """Average the splits of some columns of one token's head by their weights."""
    splits = _splits(used, wanted, MOST_SPLITS)
    if splits == 1:
        return
    number = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    split, column = tl.arange(0, MOST_SPLITS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    splits_at = parts + (number * splits + split) * (HEAD_SIZE + 1)
    logs = tl.load(splits_at + HEAD_SIZE, mask=split < splits, other=float("-inf"))
    is_cell = (split[:, None] < splits) & (column[None, :] < HEAD_SIZE)
    results = tl.load(splits_at[:, None] + column[None, :], mask=is_cell, other=0.0)
    weights = tl.exp2(logs - tl.max(logs, 0))
    result = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + number * HEAD_SIZE + column, result.to(out.dtype.element_ty), mask=column < HEAD_SIZE)
