"""The Triton kernel of a tower's attention."""

import triton
import triton.language as tl

from foveal_engine.kernels.cuda.programs.attention import LOG2_E


@triton.jit(do_not_specialize=["origin"])
def attend_within(
    x: tl.tensor,  # [rows, queries then keys then values, heads, size]
    out: tl.tensor,  # [rows from `origin` on, heads, size]
    tiles: tl.tensor,  # [tiles, 4]: the first row and the row after the last, of the tile and of its segment
    origin: int,
    scale: float,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One head of one tile of rows, which see all the rows of their segment, `KEYS` at a time.

    A head is cut into `MAIN` and `REST` columns, so one of 72 takes the work of 80 and not of 128.
    """
    tile, head, STRIDE = tiles + 4 * tl.program_id(0), tl.program_id(1), 3 * HEADS * SIZE
    first, stop, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    row, key = tl.arange(0, ROWS)[:, None], tl.arange(0, KEYS)[:, None]
    main, rest = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, max(REST, 16))[None, :]
    is_row, is_main, is_rest = row < stop - first, main < SIZE, rest < SIZE
    queries_at = x + first.to(tl.int64) * STRIDE + head * SIZE + row * STRIDE
    queries = tl.load(queries_at + main, mask=is_row & is_main, other=0.0)
    more_queries = tl.load(queries_at + rest, mask=is_row & is_rest, other=0.0)

    peak, weight = tl.full([ROWS], float("-inf"), tl.float32), tl.full([ROWS], 0.0, tl.float32)
    total, more = tl.full([ROWS, MAIN], 0.0, tl.float32), tl.full([ROWS, max(REST, 16)], 0.0, tl.float32)
    segment = x + start.to(tl.int64) * STRIDE + (HEADS + head) * SIZE
    for left in range(end - start, 0, -KEYS):
        keys_at, is_key = segment + key * STRIDE, key < left
        keys = tl.load(keys_at + main, mask=is_key & is_main, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if REST:
            more_keys = tl.load(keys_at + rest, mask=is_key & is_rest, other=0.0)
            scores = tl.dot(more_queries, tl.trans(more_keys), scores, input_precision="ieee")
        if left < KEYS:
            scores = tl.where(tl.arange(0, KEYS)[None, :] < left, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None])
        weight, peak = weight * decay + tl.sum(weights, 1), new_peak
        values = tl.load(keys_at + HEADS * SIZE + main, mask=is_key & is_main, other=0.0)
        narrow = weights.to(values.dtype)
        total = tl.dot(narrow, values, total * decay[:, None], input_precision="ieee")
        if REST:
            more_values = tl.load(keys_at + HEADS * SIZE + rest, mask=is_key & is_rest, other=0.0)
            more = tl.dot(narrow, more_values, more * decay[:, None], input_precision="ieee")
        segment += KEYS * STRIDE

    cells, share = (
        out + ((first - origin).to(tl.int64) + row) * (HEADS * SIZE) + head * SIZE,
        1 / weight[:, None],
    )
    tl.store(cells + main, (total * share).to(out.dtype.element_ty), mask=is_row & is_main)
    if REST:
        tl.store(cells + rest, (more * share).to(out.dtype.element_ty), mask=is_row & is_rest)
