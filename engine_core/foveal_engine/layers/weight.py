"""A linear map's weight, in each format that it can have. Only `linear.py` looks inside one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal_engine.kernels.grouped import CHUNK, Coding, GroupedWeight, Layout

RUN = 64  # the inputs that are rotated together, and share a scale in int8
_SPAN = 256
_REFITS = 2


@dataclass(frozen=True)
class FloatWeight:
    values: Tensor  # [outputs, inputs], at 16 or 32 bits

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def floats(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype)

    def outputs(self, index: slice | Tensor) -> "FloatWeight":
        return FloatWeight(self.values[index])


@dataclass(frozen=True)
class Int8Weight:
    """A weight whose inputs are `rotated`, as the native product rotates each row before it rounds that."""

    values: Tensor  # [outputs, inputs in whole runs], from -127 to 127
    scales: Tensor  # [outputs, runs], float32
    inputs: int

    @classmethod
    def nearest(cls, weight: "LoadedWeight") -> Self:
        """Round a weight so that each run's largest value becomes 127."""
        wide = rotated(weight.floats(torch.float32)).unflatten(1, (-1, RUN))
        scales = (wide.abs().amax(2) / 127).clamp_(min=torch.finfo(torch.float32).tiny)
        return cls((wide / scales[..., None]).round_().to(torch.int8).flatten(1), scales, weight.shape[1])

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.values), self.inputs))

    def floats(self, dtype: torch.dtype) -> Tensor:
        return rotated(self.values * self.scales.repeat_interleave(RUN, 1))[:, : self.inputs].to(dtype)

    def outputs(self, index: slice | Tensor) -> "Int8Weight":
        return Int8Weight(self.values[index], self.scales[index], self.inputs)


def rotated(rows: Tensor) -> Tensor:
    """Fill rows up to whole runs, and multiply each run by Hadamard's matrix. Twice undoes it."""
    matrix = reduce(torch.kron, [rows.new_tensor([[1, 1], [1, -1]])] * 6) / 8
    runs: Tensor = pad(rows, (0, -rows.shape[-1] % len(matrix))).unflatten(-1, (-1, len(matrix)))
    return (runs @ matrix).flatten(-2)


LoadedWeight = FloatWeight | Int8Weight | GroupedWeight


def nearest_groups(weight: LoadedWeight, bits: int) -> GroupedWeight:
    """Round a weight into the layout of a K-quant. Each group's scale and minimum are a least-squares fit."""
    (outputs, inputs), top = weight.shape, 2**bits - 1
    values = pad(weight.floats(torch.float32), (0, -inputs % _SPAN)).view(outputs, -1, _SPAN // CHUNK, CHUNK)
    (low, high), mean = values.aminmax(dim=3, keepdim=True), values.mean(3, keepdim=True)
    scales, minimums = (high - low) / top, -low

    def codes() -> Tensor:
        return (values + minimums).div_(scales).nan_to_num_(0).round_().clamp_(0, top)

    for _ in range(_REFITS):
        centred = codes()
        centred -= (centre := centred.mean(3, keepdim=True))
        fit = torch.linalg.vecdot(centred, values) / torch.linalg.vecdot(centred, centred)
        scales = fit.nan_to_num_(0)[..., None]
        minimums = scales * centre - mean
    both = torch.cat([scales, minimums], 3)
    factors = (both.abs().amax(2, keepdim=True) / 127).half().clamp_(min=2**-24)
    steps = (both / factors).round_().clamp_(-127, 127)
    scales, minimums = (steps * factors).split(1, 3)
    layout = Layout(bits, _SPAN, has_minimums=True, has_steps=True)
    rounded = codes().to(torch.uint8).flatten(1)[:, :inputs]
    return GroupedWeight.of(layout, rounded, factors, steps.flatten(1, 2)[:, : -(-inputs // CHUNK)])


def concatenated(parts: Sequence[LoadedWeight]) -> LoadedWeight:
    """The outputs of several weights, one after another. Unlike formats are widened until they agree."""
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, FloatWeight) for part in parts):
        return FloatWeight(torch.cat([part.values for part in cast(Sequence[FloatWeight], parts)]))
    if all(isinstance(part, Int8Weight) for part in parts):
        rounded = cast(Sequence[Int8Weight], parts)
        values, scales = torch.cat([p.values for p in rounded]), torch.cat([p.scales for p in rounded])
        return Int8Weight(values, scales, rounded[0].inputs)
    grouped = [part for part in parts if isinstance(part, GroupedWeight)]
    if len(grouped) == len(parts) and all(_same_order(grouped[0].order, part.order) for part in grouped):
        if len({part.layout for part in grouped}) == 1:
            return GroupedWeight.joined(grouped)
        if all(part.layout.coding in (Coding.INTEGERS, Coding.LEVELS) for part in grouped):
            return GroupedWeight.joined([part.widened() for part in grouped])
    return FloatWeight(torch.cat([part.floats(torch.float32) for part in parts]))


def with_order(weight: LoadedWeight, order: Tensor) -> LoadedWeight:
    """Take a weight whose column `i` belongs to input `order[i]`."""
    if isinstance(weight, GroupedWeight):
        return replace(weight, order=order.int())
    assert isinstance(weight, FloatWeight), "a weight is rounded to int8 after it is read"
    return FloatWeight(weight.values[:, order.argsort()])


def _same_order(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second or (first is not None and second is not None and torch.equal(first, second))
