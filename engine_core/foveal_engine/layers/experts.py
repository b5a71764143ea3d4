"""A mixture of experts: gated MLPs, of which a router chooses a few for each row."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from foveal_engine.kernels.grouped import GroupedWeight
from foveal_engine.kernels.specs import ExpertsSpec, Stack
from foveal_engine.layers.activation import ACTIVATIONS, Activation
from foveal_engine.layers.base import ForwardContext, expect_width
from foveal_engine.layers.linear import Linear
from foveal_engine.layers.norm import Norm
from foveal_engine.layers.stored import loaded


@dataclass(frozen=True)
class Experts:
    """Takes the router's logits. The experts themselves read the hidden state, through `norm`.

    A `shared` expert takes every row, weighted by the sigmoid of one more logit.
    """

    norm: Norm
    up: Linear  # each expert's gates and then its outputs, one expert after another
    activation: Activation
    down: Linear
    scales: Tensor  # [experts], float32; each multiplies its expert's weight
    top: int
    shared: tuple[Linear, Linear] | None = None
    normalizes: bool = True  # the softmax runs over the chosen experts, and not over all

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.hidden is not None, "a layer passes it"
        rows, count = self.norm(context.hidden), len(self.scales)
        logits, chosen = x[:, :count].topk(self.top)
        among = logits if self.normalizes else x[:, :count]
        weights = (logits - among.float().logsumexp(1, keepdim=True)).exp_() * self.scales[chosen]
        if context.attention and (mix := context.attention.mix):
            out = mix(rows, chosen, weights, *self.stacks(), self.activation.name)
        else:
            out = self._mix(rows, chosen, weights, context)
        if self.shared:
            up, down = self.shared
            out.addcmul_(down(self.activation(up(rows), context)), x[:, count:].sigmoid())
        return out

    @property
    def spec(self) -> ExpertsSpec:
        name, width, middle = self.activation.name, self.up.weight.shape[1], self.down.weight.shape[1]
        return ExpertsSpec(len(self.scales), self.top, width, middle, name, ACTIVATIONS[name])

    def stacks(self) -> tuple[Stack, Stack]:
        """The two weights of the routed experts, as a device's kernel takes them."""
        weights = (loaded(part.weight) for part in (self.up, self.down))
        up, down = (weight if isinstance(weight, GroupedWeight) else weight.values for weight in weights)
        return up, down

    def each(self) -> Iterator[tuple[Linear, Linear]]:
        """The two linear maps of each expert, the shared one last."""
        yield from map(self._expert, range(len(self.scales)))
        if self.shared:
            yield self.shared

    def width_after(self, width: int) -> int:
        count, hidden = len(self.scales), self.norm.weight.numel()
        expect_width("the choice of experts", count + bool(self.shared), width)
        if not 0 < self.top <= count or any(part.weight.shape[0] % count for part in (self.up, self.down)):
            raise ValueError(f"{self.top} of {count} experts cannot be chosen from {self.up.name}")
        for up, down in (self._expert(0), *filter(None, [self.shared])):
            middle = self.activation.width_after(up.width_after(hidden))
            expect_width("the sum of experts", hidden, down.width_after(middle))
        return hidden

    def _expert(self, index: int) -> tuple[Linear, Linear]:
        up, down = (part.weight.shape[0] // len(self.scales) for part in (self.up, self.down))
        ups, downs = slice(index * up, (index + 1) * up), slice(index * down, (index + 1) * down)
        return self.up.outputs(ups), self.down.outputs(downs)

    def _mix(self, x: Tensor, chosen: Tensor, weights: Tensor, context: ForwardContext) -> Tensor:
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            (rows, ranks), (up, down) = (chosen == expert).nonzero(as_tuple=True), self._expert(expert)
            out.index_add_(0, rows, down(self.activation(up(x[rows]), context)) * weights[rows, ranks, None])
        return out.to(x.dtype)
