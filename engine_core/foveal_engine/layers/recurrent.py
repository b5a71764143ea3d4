"""The mixers that keep a state of fixed size for each request, in place of keys and values."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import softplus

from foveal_engine.kernels.specs import ConvolutionSpec, DeltaSpec
from foveal_engine.layers.base import ForwardContext, expect_width
from foveal_engine.layers.norm import Norm


@dataclass(frozen=True)
class StateSlice:
    """Where an operator's state lies among a request's states."""

    index: int
    offset: int
    size: int


class StateLayout:
    """Gives each of a decoder's recurrent operators its place."""

    def __init__(self) -> None:
        self.sizes: list[int] = []

    def add(self, size: int) -> StateSlice:
        self.sizes.append(size)
        return StateSlice(len(self.sizes) - 1, sum(self.sizes[:-1]), size)


@dataclass(frozen=True)
class Convolve:
    """A causal convolution of each channel by itself. Values past its channels pass unchanged."""

    state: StateSlice
    weight: Tensor  # [taps, channels], float32
    bias: Tensor  # [channels], float32
    with_silu: bool = False

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.attention is not None, "a decoder passes it"
        channels = x[:, : self.weight.shape[1]]
        context.attention.states.convolve(self.state.index, channels, self.weight, self.bias, self.with_silu)
        return x

    @property
    def spec(self) -> ConvolutionSpec:
        return ConvolutionSpec(len(self.weight), self.weight.shape[1], self.with_silu)

    def width_after(self, width: int) -> int:
        taps, channels = self.weight.shape
        expect_width("a convolution", channels, min(width, channels))
        expect_width("the bias of a convolution", self.bias.numel(), channels)
        expect_width("the state of a convolution", self.state.size, (taps - 1) * channels)
        return width


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule of Yang, Kautz and Hatamizadeh (2024), with a norm on each head's output."""

    state: StateSlice
    spec: DeltaSpec
    rates: Tensor  # [value heads], float32 and negative
    bias: Tensor  # [value heads], float32; a state decays by exp(rate * softplus(gate + bias))
    norm: Norm

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.attention is not None, "a decoder passes it"
        spec = self.spec
        query, key, value, strength, decay = x.float().split(spec.parts, 1)
        query, key = (
            norm(part.unflatten(1, (spec.key_heads, -1)))
            for norm, part in zip(self.unit_norms, (query, key), strict=True)
        )
        gates = strength.sigmoid(), self.rates * softplus(decay + self.bias)
        value = value.unflatten(1, (spec.heads, -1))
        read = context.attention.states.delta_rule(self.state.index, query, key, value, *gates)
        return self.norm(read).flatten(1).to(x.dtype)

    @cached_property
    def unit_norms(self) -> tuple[Norm, Norm]:
        """The RMS norms that bring a query to attention's scale, and a key to length one."""
        size = self.spec.key_size
        query, key = (torch.full((size,), gain, device=self.rates.device) for gain in (1 / size, size**-0.5))
        like = partial(replace, self.norm, bias=None, eps=1e-6 / size)  # so they are fused if that one is
        return like(weight=query), like(weight=key)

    def width_after(self, width: int) -> int:
        spec = self.spec
        if spec.heads % spec.key_heads:
            raise ValueError(f"{spec.heads} value heads cannot share {spec.key_heads} key heads")
        expect_width("the delta rule", sum(spec.parts), width)
        expect_width("the state of the delta rule", self.state.size, spec.state_size)
        for gate in (self.rates, self.bias):
            expect_width("the decay of the delta rule", gate.numel(), spec.heads)
        return spec.heads * self.norm.width_after(spec.size)
