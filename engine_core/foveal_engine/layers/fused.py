"""The forms that operators take on a GPU, where each is one launch. `fusion.py` chooses them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foveal_engine.kernels.cuda import rows as kernels
from foveal_engine.kernels.cuda.tower import attend_within
from foveal_engine.layers.activation import Activation
from foveal_engine.layers.attention import TowerAttention
from foveal_engine.layers.base import Branch, ForwardContext
from foveal_engine.layers.norm import Norm
from foveal_engine.layers.rotary import Rotate


class FusedNorm(Norm):
    def __call__(self, x: Tensor, context: ForwardContext | None = None) -> Tensor:
        return kernels.normalize(x, self.weight, self.bias, self.eps)


class FusedGate(Activation):
    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return kernels.gate(x, self.name)


@dataclass(frozen=True)
class FusedRotate(Rotate):
    """It includes the norms of the heads, if they come just before."""

    turn: kernels.Turn

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        self.turn(x, *context.angles(self.rotary, x.dtype))
        return x


class FusedTowerAttention(TowerAttention):
    def __call__(self, x: Tensor, context: ForwardContext, rows: slice | None = None) -> Tensor:
        segments = tuple(self.segments(context))
        return attend_within(x, self.heads.query, self.scale, segments, rows or slice(0, len(x)))


@dataclass(frozen=True)
class FusedProduct:
    weight: Tensor  # [outputs, inputs], contiguous
    bias: Tensor | None
    unfused: Branch  # the operators that it stands for, which take a pass with adapters

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        if not context.adapters:
            return self._fused(x, context)
        for operator in self.unfused:
            x = operator(x, context)
        return x

    def _fused(self, x: Tensor, context: ForwardContext) -> Tensor:
        if x.shape[0] > 1:
            return torch.nn.functional.linear(x, self.weight, self.bias)
        return kernels.multiply_one(x, self.weight, self.bias, x.new_empty((1, self.weight.shape[0])))

    def width_after(self, width: int) -> int:
        return self.weight.shape[0]


class GeluProduct(FusedProduct):
    """cuBLAS applies tanh GELU to the results as it writes them."""

    def _fused(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert self.bias is not None, "only a map with a bias takes this form"
        return torch._addmm_activation(self.bias, x, self.weight.T, use_gelu=True)


class AddingProduct(FusedProduct):
    """A branch's last map, without a bias. It adds its results to the hidden state, and returns that."""

    def _fused(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.hidden is not None, "a layer passes it"
        if x.shape[0] > 1:
            return context.hidden.addmm_(x, self.weight.T)
        return kernels.multiply_one(x, self.weight, context.hidden, context.hidden)
