"""Linear maps through the Triton kernel that reads quantised weights."""

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.tiles import LEAST_SIDE, tiles_for
from foveal_engine.kernels.grouped import GroupedWeight, Layout

# A tile's rows, its outputs, and the inputs of a round. Narrow tiles spread few rows over more processors.
_NARROW, _WIDE = (LEAST_SIDE, 32, 64), (64, 64, 16)


class TritonLinear:
    def __init__(self, weight: GroupedWeight, bias: Tensor | None = None) -> None:
        self._weight, self._bias = weight, bias
        self._arrays, self._layout = arrays_of(weight)

    def __call__(self, x: Tensor) -> Tensor:
        from foveal_engine.kernels.cuda.programs import grouped as programs

        (outputs, inputs), rows = self._weight.shape, len(x)
        tile_rows, columns, depth = _NARROW if rows <= LEAST_SIDE else _WIDE
        out = x.new_empty((rows, outputs))
        programs.multiply[tiles_for(outputs, columns), tiles_for(rows, tile_rows)](
            *(in_order(x, self._weight), self._arrays, out, rows, outputs),
            INPUTS=inputs,
            LAYOUT=self._layout,
            ROWS=tile_rows,
            COLUMNS=columns,
            DEPTH=depth,
        )
        return out if self._bias is None else out.add_(self._bias)


def arrays_of(weight: Tensor | GroupedWeight) -> tuple[tuple[Tensor, ...], Layout | None]:
    """A weight as the kernels take it."""
    if isinstance(weight, Tensor):
        return (weight.contiguous(),), None
    parts = weight.codes, weight.factors, weight.steps
    return tuple(part.contiguous() for part in parts if part is not None), weight.layout


def in_order(x: Tensor, weight: Tensor | GroupedWeight) -> Tensor:
    """The rows, with their values in the order in which the weight is stored."""
    if isinstance(weight, GroupedWeight) and weight.order is not None:
        return torch.index_select(x, 1, weight.order)
    return x.contiguous()
