"""Operators that join a second input to a branch's rows."""

from dataclasses import dataclass

from torch import Tensor

from foveal_engine.layers.base import Branch, ForwardContext, expect_width, run_branch


@dataclass(frozen=True)
class Side:
    """Holds another branch, which also begins at the hidden state. The builder checks its widths."""

    branch: Branch

    def width_after(self, width: int) -> int:
        return width


class Times(Side):
    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return x.mul_(run_branch(self.branch, context))


class Plus(Side):
    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return x.add_(run_branch(self.branch, context))


@dataclass(frozen=True)
class TimesLayerInput:
    """Multiply by the rows that the decoder has prepared for this layer."""

    width: int

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.layer_input is not None, "a decoder with such layers passes it"
        return x.mul_(context.layer_input)

    def width_after(self, width: int) -> int:
        expect_width("a layer's own input", self.width, width)
        return width
