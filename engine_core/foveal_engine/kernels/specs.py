"""The shapes of a decoder's recurrent mixers and experts, at which a device's kernels are checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from foveal_engine.kernels.grouped import GroupedWeight

Stack = Tensor | GroupedWeight  # the matrices of all the experts, one after another


@dataclass(frozen=True)
class ConvolutionSpec:
    taps: int
    channels: int
    with_silu: bool

    @property
    def state_size(self) -> int:
        return (self.taps - 1) * self.channels


@dataclass(frozen=True)
class DeltaSpec:
    key_heads: int  # of keys, and as many of queries
    key_size: int
    heads: int  # of values
    size: int

    @property
    def parts(self) -> list[int]:
        """The widths of a row's queries, keys, values, strengths and decays."""
        return [self.key_heads * self.key_size] * 2 + [self.heads * self.size] + [self.heads] * 2

    @property
    def state_size(self) -> int:
        return self.heads * self.key_size * self.size


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    top: int
    width: int
    middle: int
    activation: str
    activate: Callable[[Tensor], Tensor]  # the same activation, in torch


OperatorSpec = ConvolutionSpec | DeltaSpec | ExpertsSpec


class Mix(Protocol):
    """A device's kernel for routed experts. It never waits for the device, so a graph can record it."""

    def __call__(
        self, x: Tensor, chosen: Tensor, weights: Tensor, up: Stack, down: Stack, activation: str
    ) -> Tensor:
        """Give each of `[rows, width]` the weighted sum of its experts' results.

        A row's experts, which all differ, and their float32 weights are `[rows, top]`. An expert's `up`
        is `[gates then outputs, width]`, and its `down` is `[width, middle]`.
        """
