"""The Triton kernels of the recurrent mixers.

A negative slot is `NO_STATE`. As a source it stands for zeros, and as a target for no save.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["places", "sources", "targets", "tokens"])
def convolve(
    inputs: tl.tensor,  # [tokens, channels]
    out: tl.tensor,  # [tokens, channels]
    weight: tl.tensor,  # [taps, channels]
    bias: tl.tensor,
    states: tl.tensor,  # [slots, taps - 1, channels]
    places: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    tokens: int,
    out_stride: int,
    slot_stride: int,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WITH_SILU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some channels of some tokens, of any chunks.

    A token's earlier inputs lie in its chunk or in the state before that, so no token waits for another.
    """
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    channel = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_row, is_channel = row < tokens, channel < CHANNELS
    is_cell = is_row & is_channel
    place = tl.load(places + row, mask=is_row, other=0)
    source = tl.load(sources + row, mask=is_row, other=-1)
    target = tl.load(targets + row, mask=is_row, other=-1)

    total = tl.full([ROWS, COLUMNS], 0.0, tl.float32) + tl.load(bias + channel, mask=is_channel, other=0.0)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        new = tl.load(inputs + (row - back) * CHANNELS + channel, mask=is_cell & (place >= back), other=0.0)
        kept = states + source * slot_stride + (place + tap) * CHANNELS + channel
        value = new.to(tl.float32) + tl.load(kept, mask=is_cell & (place < back) & (source >= 0), other=0.0)
        total += value * tl.load(weight + tap * CHANNELS + channel, mask=is_channel, other=0.0)
        if tap > 0:
            saved = states + target * slot_stride + (tap - 1) * CHANNELS + channel
            tl.store(saved, value, mask=is_cell & (target >= 0))
    if WITH_SILU:
        total = total / (1 + tl.exp(-total))
    tl.store(out + row * out_stride + channel, total.to(out.dtype.element_ty), mask=is_cell)


@triton.jit(do_not_specialize=["firsts", "sources", "targets"])
def delta_rule(
    query: tl.tensor,  # [tokens, key heads, key size]
    key: tl.tensor,
    value: tl.tensor,  # [tokens, heads, size]
    strength: tl.tensor,  # [tokens, heads]
    log_decay: tl.tensor,
    out: tl.tensor,  # [tokens, heads, size]
    states: tl.tensor,  # [slots, heads, key size, size]
    firsts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    slot_stride: int,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Take some columns of one head's state through one chunk, token by token.

    The columns do not affect one another, and they stay in registers from the first token to the last.
    """
    chunk, head = tl.program_id(2), tl.program_id(1)
    row, column = tl.arange(0, ROWS)[:, None], (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    is_row, is_column = row < KEY_SIZE, column < SIZE
    cells = states + (head * KEY_SIZE + row) * SIZE + column
    first, end = tl.load(firsts + chunk), tl.load(firsts + chunk + 1)
    if first == end:  # a graph has room for more chunks than a step has
        return
    source = tl.load(sources + first)
    memory = tl.load(cells + source * slot_stride, mask=is_row & is_column & (source >= 0), other=0.0)

    for token in tl.range(first, end, num_stages=3):  # the next tokens load while this one computes
        at_key = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_SIZE + row
        at_gate = token * HEADS + head
        keys = tl.load(key + at_key, mask=is_row, other=0.0)
        queries = tl.load(query + at_key, mask=is_row, other=0.0)
        values = tl.load(value + at_gate * SIZE + column, mask=is_column, other=0.0)
        target = tl.load(targets + token)

        memory *= tl.exp(tl.load(log_decay + at_gate))
        memory += keys * ((values - tl.sum(keys * memory, 0)[None, :]) * tl.load(strength + at_gate))
        tl.store(out + at_gate * SIZE + column, tl.sum(queries * memory, 0)[None, :], mask=is_column)
        if target >= 0:
            tl.store(cells + target * slot_stride, memory, mask=is_row & is_column)
