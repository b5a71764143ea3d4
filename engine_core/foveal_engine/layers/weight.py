"""A linear map's weight, in each format that it can have. Only `linear.py` looks inside one."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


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
    values: Tensor  # [outputs, inputs], from -127 to 127
    scales: Tensor  # [outputs, 1], float32

    @classmethod
    def nearest(cls, weight: "Weight") -> Self:
        """Round a weight so that each output's largest value becomes 127."""
        wide = weight.floats(torch.float32)
        scales = (wide.abs().amax(1, keepdim=True) / 127).clamp_(min=torch.finfo(torch.float32).tiny)
        return cls((wide / scales).round_().to(torch.int8), scales)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def floats(self, dtype: torch.dtype) -> Tensor:
        return (self.values * self.scales).to(dtype)

    def outputs(self, index: slice | Tensor) -> "Int8Weight":
        return Int8Weight(self.values[index], self.scales[index])


Weight = FloatWeight | Int8Weight
