"""Linear maps whose inputs and outputs are clipped."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foveal_engine.layers.base import Branch, ForwardContext


class Bounds(NamedTuple):
    input_min: float
    input_max: float
    output_min: float
    output_max: float


@dataclass(frozen=True)
class Clipped:
    """Maps of one input, with their outputs side by side. Each has its own bounds, so they stay apart."""

    linears: Branch
    bounds: Sequence[Bounds]

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        parts = [
            linear(x.clamp(*bounds[:2]), context).clamp_(*bounds[2:])
            for linear, bounds in zip(self.linears, self.bounds, strict=True)
        ]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def width_after(self, width: int) -> int:
        return sum(linear.width_after(width) for linear in self.linears)
