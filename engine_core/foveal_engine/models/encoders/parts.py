"""The parts of a tuned encoder: its layers, and the chains of operators before and after them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from foveal_engine.layers import Clipped, Heads, Linear, TowerAttention
from foveal_engine.layers.base import Branch, ForwardContext, run_branch
from foveal_engine.layers.lora import RowAdapters
from foveal_engine.layers.tower import split_at_attention
from foveal_engine.models.weights import Weights


@dataclass(frozen=True)
class Concatenate:
    """Put each cell's patches side by side, as one row."""

    patches: int

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return x.reshape(len(x) // self.patches, -1)

    def width_after(self, width: int) -> int:
        return width * self.patches


@dataclass(frozen=True)
class Average:
    """Turn each cell's patches into their mean."""

    patches: int

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return x.view(-1, self.patches, x.shape[1]).mean(1)

    def width_after(self, width: int) -> int:
        return width


class Chain:
    """Operators that run one after another, outside a layer. They take patches of `width` values."""

    def __init__(self, tensors: Weights, width: int, operators: Branch) -> None:
        self.flops = _flops(operators)
        self._operators, self.outputs = tensors.builder.chain("the vision tower", width, operators)

    def __call__(self, x: Tensor, adapters: RowAdapters | None = None) -> Tensor:
        return run_branch(self._operators, ForwardContext(adapters=adapters, hidden=x))


class EncoderLayer:
    """A tower's layer, and the arithmetic of its halves for one patch, without attention's."""

    def __init__(self, tensors: Weights, width: int, branches: Sequence[Branch]) -> None:
        before, self.attention, after = split_at_attention(branches)
        self.first_flops, self._second_flops = _flops(before), sum(map(_flops, after))
        self.halves = tensors.tower_layer(width, branches)

    def second_flops(self, seen: float) -> float:
        """The second half's arithmetic for one patch, which attends to `seen` patches."""
        return self._second_flops + 4 * self.attention.heads.query * self.attention.heads.size * seen


def _flops(operators: Branch) -> float:
    """The arithmetic of the linear maps, for one patch."""
    flops, patches = 0.0, 1
    for operator in operators:
        if isinstance(operator, Concatenate | Average):
            patches *= operator.patches
        elif isinstance(operator, Clipped):
            flops += _flops(operator.linears) / patches
        elif isinstance(operator, Linear):
            flops += 2 * operator.weight.shape.numel() / patches
    return flops


def equal_heads(width: int, count: int) -> Heads:
    return Heads(count, count, width // count)


def attention(heads: Heads, in_windows: bool = False) -> TowerAttention:
    return TowerAttention(heads, heads.size**-0.5, in_windows)


def find_projector(weights: Weights) -> Weights:
    """The MLP between the tower and the decoder, in LLaVA and the models that follow its names."""
    return weights.holding("multi_modal_projector.linear_1.weight").under("multi_modal_projector")
