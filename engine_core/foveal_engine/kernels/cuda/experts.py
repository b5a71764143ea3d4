"""Routed experts through the Triton kernels. Only the device learns which were chosen."""

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.grouped import arrays_of, in_order
from foveal_engine.kernels.cuda.rows import ACTIVATIONS
from foveal_engine.kernels.cuda.tiles import LEAST_SIDE, side, tiles_for
from foveal_engine.kernels.specs import Stack

FEW_ROWS = LEAST_SIDE  # for each expert, on average

# A tile's pairs, its outputs, and the bytes of inputs in a round. With few rows the time goes into reading
# the matrices, and narrow tiles spread that over more processors.
_NARROW, _WIDE = (LEAST_SIDE, 32, 256), (64, 64, 128)
_MOST_EXPERTS = 512  # models with up to so many share the binaries that the check has run


def mix(x: Tensor, chosen: Tensor, weights: Tensor, up: Stack, down: Stack, activation: str) -> Tensor:
    """A `Mix` that groups the rows by expert, and reads a matrix once for each tile of its rows."""
    from foveal_engine.kernels.cuda.programs import experts as programs

    if activation not in ACTIVATIONS:
        raise ValueError(f"the experts' kernel has no {activation}, only {' and '.join(ACTIVATIONS)}")
    (rows, top), pairs, width = chosen.shape, chosen.numel(), x.shape[1]
    experts, middle = down.shape[0] // width, down.shape[1]
    members, counts = (x.new_empty(size, dtype=torch.int32) for size in (experts * rows, experts))
    programs.gather[experts,](chosen.contiguous(), members, counts, pairs, rows, PAIRS=1024)

    tile_rows, columns, depth = _NARROW if pairs <= FEW_ROWS * experts else _WIDE
    used = min(experts, pairs)
    most_tiles = used + (pairs - used) // tile_rows

    def multiply(inputs: Tensor, matrices: Stack, outputs: int, gate: str | None) -> Tensor:
        out, (arrays, layout) = x.new_empty((pairs, outputs)), arrays_of(matrices)
        programs.multiply[tiles_for(outputs, columns), most_tiles](
            *(in_order(inputs, matrices), arrays, weights.contiguous()),
            *(out, members, counts, experts, rows),
            INPUTS=inputs.shape[1],
            OUTPUTS=outputs,
            LAYOUT=layout,
            TOP=top,
            ACTIVATION=gate,
            MOST_EXPERTS=max(side(experts), _MOST_EXPERTS),
            ROWS=tile_rows,
            COLUMNS=columns,
            DEPTH=depth // (4 if layout else x.itemsize),
        )
        return out

    # A sum in fixed order, where atomic additions would make an answer vary between runs.
    return multiply(multiply(x, up, middle, activation), down, width, None).view(rows, top, width).sum(1)
