"""Normalisation, of whole rows or of each attention head, and a learned scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foveal_engine.layers.attention import Heads
from foveal_engine.layers.base import ForwardContext, expect_width


@dataclass(frozen=True)
class Norm:
    """Layer normalisation if it has a bias, and RMS normalisation if not, in its weight's dtype."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    name: str = "a norm"

    def __call__(self, x: Tensor, context: ForwardContext | None = None) -> Tensor:
        if x.dtype is not self.weight.dtype:
            return self(x.to(self.weight.dtype)).to(x.dtype)
        if self.bias is None:
            return torch.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return torch.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)

    def width_after(self, width: int) -> int:
        for tensor in (self.weight, self.bias):
            if tensor is not None:
                expect_width(self.name, tensor.numel(), width)
        return width


@dataclass(frozen=True)
class Scale:
    """Multiply each of a row's values by a learned factor."""

    weight: Tensor
    name: str = "a scale"

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return x.mul_(self.weight)

    def width_after(self, width: int) -> int:
        expect_width(self.name, self.weight.numel(), width)
        return width


@dataclass(frozen=True)
class HeadNorm:
    """Normalise each query head with one norm, each key head with another, and perhaps the values."""

    heads: Heads
    query: Norm
    key: Norm | None = None
    value: Norm | None = None

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        for norm, first, count in self.runs():
            heads = self.heads.split(x).narrow(1, first, count)
            heads.copy_(norm(heads))
        return x

    def runs(self) -> list[tuple[Norm, int, int]]:
        """Each norm, with its first head and its number of heads."""
        query, kv = self.heads.query, self.heads.kv
        runs = ((self.query, 0, query), (self.key, query, kv), (self.value, query + kv, kv))
        return [(norm, first, count) for norm, first, count in runs if norm]

    def width_after(self, width: int) -> int:
        self.heads.check(width)
        for norm, _, _ in self.runs():
            norm.width_after(self.heads.size)
        return width
