"""What every operator has, and what it may read besides its input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from foveal_engine.kernels.attention import AttentionBackend
from foveal_engine.layers.lora import RowAdapters

Angles = tuple[Tensor, Tensor]  # rotary cosines and sines


class Segments(NamedTuple):
    """Consecutive runs of a tower's rows. A row attends to those of its own segment."""

    length: int
    number: int


@dataclass(slots=True)
class ForwardContext:
    """What the layers of one pass share."""

    attention: AttentionBackend | None = None  # a decoder's
    positions: Tensor | None = None  # rotary: `[tokens]`, or `[axes, tokens]`
    segments: Sequence[Segments] = ()  # a tower's: one for each picture or tile
    windows: Sequence[Segments] = ()  # for those of its layers that attend in windows
    layer_input: Tensor | None = None  # `[rows, width]`, for a layer that has an input of its own
    media: Tensor | None = None  # `[rows]`, bool; which of a decoder's rows are no text, if any
    adapters: RowAdapters | None = None  # if any row has one
    hidden: Tensor | None = None  # where the running branch began
    checked: dict[object, Any] = field(default_factory=dict)  # what native layers have verified already
    _angles: dict[object, Angles] = field(default_factory=dict)

    def angles(self, rotary: Callable[[Tensor, torch.dtype], Angles], dtype: torch.dtype) -> Angles:
        """Compute a rotary embedding once, for all the layers that use it."""
        if rotary not in self._angles:
            assert self.positions is not None, "a model with rotary positions passes them"
            self._angles[rotary] = rotary(self.positions, dtype)
        return self._angles[rotary]


class Operator(Protocol):
    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        """Map `[rows, width]` to `[rows, new width]`. Only `Norm` and `Linear` never overwrite `x`."""

    def width_after(self, width: int) -> int:
        """The width of its output. Raises `ValueError` if it cannot take rows of this width."""


Branch = Sequence[Operator]  # they run in order on the hidden state, and their result is added to it
Layer = Callable[[Tensor, ForwardContext], None]  # updates the hidden state, `[rows, width]`, in place


def run_branch(branch: Branch, context: ForwardContext) -> Tensor:
    assert context.hidden is not None, "a layer passes it"
    x = context.hidden
    for operator in branch:
        x = operator(x, context)
    return x


def expect_width(name: str, wanted: int, width: int) -> None:
    if width != wanted:
        raise ValueError(f"{name} takes {wanted} values, but gets {width}")
