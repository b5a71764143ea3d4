"""The activation between an MLP's two linear maps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from foveal_engine.layers.base import ForwardContext

# Under their names in transformers' configurations.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": torch.clone,
    "sigmoid": torch.sigmoid,
    "silu": silu,
    "gelu": gelu,
    "quick_gelu": lambda x: torch.sigmoid(1.702 * x).mul_(x),
    "gelu_pytorch_tanh": partial(gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Activation:
    name: str
    gated: bool = False  # the first half of a row is activated, and then weighs the second half

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        if not self.gated:
            return ACTIVATIONS[self.name](x)
        gate, up = x.chunk(2, -1)
        return ACTIVATIONS[self.name](gate).mul_(up)

    def width_after(self, width: int) -> int:
        if self.gated and width % 2:
            raise ValueError(f"the gate takes two equal halves, but gets {width} values")
        return width // 2 if self.gated else width
