"""The linear map, and the fastest matrix path for each format of its weight."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from foveal_engine.kernels.device import Placement, cpu_has_amx, cpu_has_bf16
from foveal_engine.kernels.linear import OneDnnLinear, TorchLinear
from foveal_engine.kernels.native import Arithmetic, Kernel, NativeLinear, load_kernel
from foveal_engine.layers.base import ForwardContext, expect_width
from foveal_engine.layers.weight import Int8Weight, Weight

Product = Callable[[Tensor], Tensor]  # from `[rows, inputs]` to `[rows, outputs]`


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Tensor | None = None
    name: str = "a linear map"
    exact: bool = False  # `--quantization` leaves it as it is

    def __call__(self, x: Tensor, context: ForwardContext | None = None) -> Tensor:
        return torch.nn.functional.linear(x, self.weight.floats(x.dtype), self.bias)

    def outputs(self, index: slice | Tensor) -> "Linear":
        """The map that gives only these of the outputs."""
        return replace(
            self, weight=self.weight.outputs(index), bias=None if self.bias is None else self.bias[index]
        )

    def width_after(self, width: int) -> int:
        outputs, inputs = self.weight.shape
        expect_width(self.name, inputs, width)
        if self.bias is not None:
            expect_width(f"the bias of {self.name}", self.bias.numel(), outputs)
        return outputs


def pack(linear: Linear, kernel: Kernel, in_bfloat16: bool, gated: bool = False) -> NativeLinear | None:
    """Lay the weight out for the native kernel. `None` if that would round it.

    With `in_bfloat16`, a float weight's inputs are rounded to bfloat16 too.
    """
    weight = linear.weight
    if isinstance(weight, Int8Weight):
        return NativeLinear(kernel, weight.values, linear.bias, Arithmetic.BYTES, gated, weight.scales)
    if (narrow := as_bfloat16(weight.values)) is None:
        return None
    arithmetic = Arithmetic.PAIRS if in_bfloat16 else Arithmetic.WIDENED
    return NativeLinear(kernel, narrow, linear.bias, arithmetic, gated)


def fastest_product(linear: Linear, placement: Placement) -> tuple[str, Product]:
    """Choose how a linear map runs by itself, outside a native layer. Also returns the path's name."""
    dtype, on_cpu = placement.dtype, placement.device.type == "cpu"
    in_bfloat16 = on_cpu and dtype is torch.bfloat16 and cpu_has_bf16()
    # oneDNN can use AMX, but beside int8 layers the activations are float32, which it would refuse.
    amx = in_bfloat16 and cpu_has_amx() and not placement.quantization
    if on_cpu and not amx and (kernel := load_kernel()) and (native := pack(linear, kernel, in_bfloat16)):
        return "the native kernel over 16-bit weights", native
    if on_cpu and (in_bfloat16 or dtype is torch.float32) and torch.backends.mkldnn.is_available():
        return "oneDNN over packed weights", OneDnnLinear(linear.weight.floats(dtype), linear.bias)
    return "torch", TorchLinear(linear.weight.floats(dtype), linear.bias)


def as_bfloat16(values: Tensor) -> Tensor | None:
    """The same values as bfloat16, or `None` if any would be rounded."""
    narrow = values.to(torch.bfloat16)
    return narrow if narrow is values or torch.equal(narrow.to(values.dtype), values) else None
