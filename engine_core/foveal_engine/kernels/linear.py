"""Matrix products through torch and through oneDNN."""

import torch
from torch import Tensor

from foveal_engine.kernels.grouped import GroupedWeight

_MOST_WIDENED = 2**24  # weights at a time


class TorchLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)


class WideningLinear:
    """Keeps a quantised weight small where no kernel can read it."""

    def __init__(self, weight: GroupedWeight, bias: Tensor | None) -> None:
        rows = max(_MOST_WIDENED // weight.inputs, 1)
        self._parts = [weight.outputs(slice(at, at + rows)) for at in range(0, weight.shape[0], rows)]
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.cat([x @ part.floats(x.dtype).T for part in self._parts], -1)
        return out if self._bias is None else out.add_(self._bias)


class OneDnnLinear:
    """Reorders the weight once, where torch's own operator would do it in every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, 256), bias

    def __call__(self, x: Tensor) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return out
