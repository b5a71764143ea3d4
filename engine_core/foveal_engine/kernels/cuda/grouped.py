"""Linear maps through the Triton kernels that read quantised weights."""

import math

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.tiles import LEAST_SIDE, tiles_for
from foveal_engine.kernels.device import has_tensor_cores
from foveal_engine.kernels.grouped import GroupedWeight, Layout

FEW_ROWS, MANY_ROWS = 2, 128  # at most so many are multiplied one by one, and at most so many in tiles

_ROW = {"COLUMNS": 8, "DEPTH": 1024}
_NARROW = {"ROWS": LEAST_SIDE, "COLUMNS": 64, "DEPTH": 128}
_WIDE = _NARROW | {"ROWS": 64}
_SMALL = {"ROWS": LEAST_SIDE, "COLUMNS": 32, "DEPTH": 32}  # without tensor cores, as in float32
_WIDENING = {"COLUMNS": 8, "DEPTH": 512}
_PROGRAMS, _MOST_SPLITS = 1024, 8  # the inputs are split until there are about so many programs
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
        rows = x.shape[0]
        way = self._by_rows if rows <= FEW_ROWS else self._by_tiles if rows <= MANY_ROWS else self._by_cublas
        out = way(in_order(x, self._weight))
        return out if self._bias is None else out.add_(self._bias)

    def _by_rows(self, x: Tensor) -> Tensor:
        out = x.new_empty((x.shape[0], self._outputs))
        grid = tiles_for(self._outputs, _ROW["COLUMNS"]), x.shape[0]
        self._programs.multiply_row[grid](x, self._arrays, out, self._outputs, **self._constants, **_ROW)
        return out

    def _by_tiles(self, x: Tensor) -> Tensor:
        (rows, inputs), outputs = x.shape, self._outputs
        large = _NARROW if rows <= LEAST_SIDE else _WIDE
        tile = large if self._has_tensor_cores and x.itemsize == 2 else _SMALL
        grid = tiles_for(outputs, tile["COLUMNS"]), tiles_for(rows, tile["ROWS"])
        splits = min(max(_PROGRAMS // math.prod(grid), 1), _MOST_SPLITS, tiles_for(inputs, tile["DEPTH"]))
        parts = x.new_empty((splits, rows, outputs), dtype=torch.float32)
        self._programs.multiply[*grid, splits](
            x, self._arrays, parts, rows, outputs, **self._constants, **tile
        )
        return (parts.sum(0) if splits > 1 else parts[0]).to(x.dtype)

    def _by_cublas(self, x: Tensor) -> Tensor:
        out = x.new_empty((x.shape[0], self._outputs))
        step = max(_MOST_WIDENED // x.shape[1] // LEAST_SIDE, 1) * LEAST_SIDE
        for origin in range(0, self._outputs, step):
            part = out[:, origin : origin + step]
            torch.mm(x, self._widened(origin, part.shape[1], x).T, out=part)
        return out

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
