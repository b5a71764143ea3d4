"""Linear maps through the Triton kernels that read quantised weights."""

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.tiles import LEAST_SIDE, tiles_for
from foveal_engine.kernels.device import has_tensor_cores
from foveal_engine.kernels.grouped import GroupedWeight, Layout

FEW_ROWS, MANY_ROWS = 2, 128  # at most so many are multiplied one by one, and at most so many in tiles

_ROW = {"COLUMNS": 8, "DEPTH": 1024}
_NARROW = {"ROWS": LEAST_SIDE, "COLUMNS": 32, "DEPTH": 256}
_WIDE = {"ROWS": 64, "COLUMNS": 32, "DEPTH": 128}
_SMALL = {"ROWS": LEAST_SIDE, "COLUMNS": 32, "DEPTH": 32}  # without tensor cores, as in float32
_WIDENING = {"COLUMNS": 8, "DEPTH": 512}
_MOST_WIDENED = 2**27  # weights at a time


class TritonLinear:
    """Few rows read the codes in place. For many, it pays to widen the weight and leave it to cuBLAS."""

    def __init__(self, weight: GroupedWeight, bias: Tensor | None = None) -> None:
        from foveal_engine.kernels.cuda.programs import grouped

        self._programs, self._weight, self._bias = grouped, weight, bias
        self._has_tensor_cores = has_tensor_cores(weight.codes.device)
        self._arrays, layout = arrays_of(weight)
        self._outputs, self._constants = weight.shape[0], {"INPUTS": weight.inputs, "LAYOUT": layout}

    def __call__(self, x: Tensor) -> Tensor:
        x, rows, outputs = in_order(x, self._weight), x.shape[0], self._outputs
        out = x.new_empty((rows, outputs))
        if rows <= FEW_ROWS:
            grid = tiles_for(outputs, _ROW["COLUMNS"]), rows
            self._programs.multiply_row[grid](x, self._arrays, out, outputs, **self._constants, **_ROW)
        elif rows <= MANY_ROWS:
            large = _NARROW if rows <= 2 * LEAST_SIDE else _WIDE
            tile = large if self._has_tensor_cores and x.itemsize == 2 else _SMALL
            grid = tiles_for(outputs, tile["COLUMNS"]), tiles_for(rows, tile["ROWS"])
            self._programs.multiply[grid](x, self._arrays, out, rows, outputs, **self._constants, **tile)
        else:
            step = max(_MOST_WIDENED // x.shape[1] // LEAST_SIDE, 1) * LEAST_SIDE
            for origin in range(0, outputs, step):
                part = out[:, origin : origin + step]
                torch.mm(x, self._widened(origin, part.shape[1], x).T, out=part)
        return out if self._bias is None else out.add_(self._bias)

    def _widened(self, origin: int, outputs: int, like: Tensor) -> Tensor:
        wide = like.new_empty((outputs, like.shape[1]))
        grid = tiles_for(outputs, _WIDENING["COLUMNS"]), tiles_for(like.shape[1], _WIDENING["DEPTH"])
        self._programs.widen[grid](self._arrays, wide, origin, outputs, **self._constants, **_WIDENING)
        return wide


def arrays_of(weight: Tensor | GroupedWeight) -> tuple[tuple[Tensor, ...], Layout | None]:
    """A weight as the kernels take it."""
    if isinstance(weight, Tensor):
        return (weight.contiguous(),), None
    parts = weight.codes.contiguous().view(torch.int32), weight.factors, weight.steps
    return tuple(part.contiguous() for part in parts if part is not None), weight.layout


def in_order(x: Tensor, weight: Tensor | GroupedWeight) -> Tensor:
    """The rows, with their values in the order in which the weight is stored."""
    if isinstance(weight, GroupedWeight) and weight.order is not None:
        return torch.index_select(x, 1, weight.order)
    return x.contiguous()
