"""Give each weight the fastest matrix path that computes the same product."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from foveal_engine.kernels.device import Placement, processor_has_amx, processor_has_bf16
from foveal_engine.kernels.native import Format, NativeLinear, load_kernel

Linear = Callable[[Tensor], Tensor]

NATIVE = "the native kernel over 16-bit weights"
ONEDNN = "oneDNN over packed weights"
TORCH = "torch"


class TorchLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self._weight, self._bias)


class OneDnnLinear:
    """The weight is reordered once, where torch's own operator would do it in every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, 256), bias

    def __call__(self, x: Tensor) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return out


def as_bfloat16(weight: Tensor) -> Tensor | None:
    """The same values in half the bytes, or `None` if any would be rounded."""
    narrow = weight.to(torch.bfloat16)
    return narrow if narrow is weight or torch.equal(narrow.to(weight.dtype), weight) else None


class LinearMaker:
    """Makes linear layers over `[rows, inputs]` tensors, and counts the paths that it chose."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._paths: Counter[str] = Counter()

    def __str__(self) -> str:
        return " and ".join(f"{count} matrices through {path}" for path, count in self._paths.most_common())

    def __call__(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        path, linear = self._choose(weight, bias)
        self._paths[path] += 1
        return linear

    def _choose(self, weight: Tensor, bias: Tensor | None) -> tuple[str, Linear]:
        dtype = self._placement.dtype
        if self._placement.device.type != "cpu":
            return TORCH, TorchLinear(weight, bias)
        bf16_arithmetic = dtype is torch.bfloat16 and processor_has_bf16()
        # oneDNN can use AMX, but beside int8 layers the activations are float32, which it would refuse.
        amx = bf16_arithmetic and processor_has_amx() and not self._placement.quantization
        if not amx and (narrow := as_bfloat16(weight)) is not None and (kernel := load_kernel()):
            return NATIVE, NativeLinear(
                kernel, narrow, bias, Format.PAIRS if bf16_arithmetic else Format.WIDENED
            )
        if (bf16_arithmetic or dtype is torch.float32) and torch.backends.mkldnn.is_available():
            return ONEDNN, OneDnnLinear(weight, bias)
        return TORCH, TorchLinear(weight, bias)
