"""The linear map, and the fastest matrix path for each format of its weight."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.check_weights import checked_product
from foveal_engine.kernels.device import Placement, cpu_has_amx, cpu_has_bf16
from foveal_engine.kernels.grouped import CHUNK, Coding, GroupedWeight, Layout
from foveal_engine.kernels.linear import OneDnnLinear, TorchLinear, WideningLinear
from foveal_engine.kernels.native import Kernel, NativeLinear
from foveal_engine.kernels.packed_cache import PackedCache
from foveal_engine.kernels.packing import Arithmetic, Packed, pack_groups, pack_tiles
from foveal_engine.layers.base import ForwardContext, expect_width
from foveal_engine.layers.lora import Site, Sites
from foveal_engine.layers.stored import StoredWeight, Weight, loaded
from foveal_engine.layers.weight import Int8Weight, LoadedWeight

Product = Callable[[Tensor], Tensor]  # from `[rows, inputs]` to `[rows, outputs]`


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Tensor | None = None
    name: str = "a linear map"
    exact: bool = False  # `--quantization` leaves it as it is
    site: Site | None = None  # if adapters can change it

    def __call__(self, x: Tensor, context: ForwardContext | None = None) -> Tensor:
        return torch.nn.functional.linear(x, self.weight.floats(x.dtype), self.bias)

    def outputs(self, index: slice | Tensor) -> "Linear":
        """The map that gives only these of the outputs."""
        bias, site = None if self.bias is None else self.bias[index], self.site and self.site.outputs(index)
        return replace(self, weight=self.weight.outputs(index), bias=bias, site=site)

    def runs(self) -> list["Linear"]:
        """Maps with one format each, whose outputs side by side are this one's."""
        if not isinstance(self.weight, StoredWeight) or len(self.weight.runs()) == 1:
            return [self]
        ends = [0, *accumulate(run.shape[0] for run in self.weight.runs())]
        return [self.outputs(slice(*pair)) for pair in pairwise(ends)]

    def width_after(self, width: int) -> int:
        outputs, inputs = self.weight.shape
        expect_width(self.name, inputs, width)
        if self.bias is not None:
            expect_width(f"the bias of {self.name}", self.bias.numel(), outputs)
        return outputs


@dataclass(frozen=True)
class FastLinear:
    """A linear map that has let go of its weight, which the product holds in its own layout."""

    product: Product
    outputs: int
    site: Site | None = None
    bias: Tensor | None = None  # the product adds it

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        y = self.product(x)
        if context.adapters and self.site:
            context.adapters.apply(self.site, x, y, self.bias)
        return y

    def width_after(self, width: int) -> int:
        return self.outputs


@dataclass(frozen=True)
class Packer:
    """Lays weights out for a kernel. With `in_bfloat16`, a float weight's inputs are rounded to that too."""

    kernel: Kernel
    in_bfloat16: bool
    cache: PackedCache
    attends_in_bytes: bool = False  # a tower's attention runs in int8, if its head size is a multiple of 64
    sites: Sites = field(default_factory=Sites)

    def pack(self, linear: Linear, gated: bool = False) -> NativeLinear:
        """A float weight is packed at 16 bits if that rounds none of its values."""
        packed = self.cache.kept(lambda: self._packed(loaded(linear.weight), gated))
        return NativeLinear(self.kernel, packed, linear.bias)

    def _packed(self, weight: LoadedWeight, gated: bool) -> Packed:
        lanes = self.kernel.lanes
        if isinstance(weight, GroupedWeight):
            return pack_groups(weight, lanes, gated)
        if isinstance(weight, Int8Weight):
            return pack_tiles(weight.values, lanes, Arithmetic.BYTES, gated, weight.scales, weight.inputs)
        if (narrow := exactly(weight.values, torch.bfloat16)) is not None:
            arithmetic = Arithmetic.PAIRS if self.in_bfloat16 else Arithmetic.WIDENED
            return pack_tiles(narrow, lanes, arithmetic, gated)
        if (narrow := exactly(weight.values, torch.float16)) is not None:
            outputs, inputs = narrow.shape
            layout = Layout(16, inputs + -inputs % CHUNK, coding=Coding.FLOAT16)
            return pack_groups(GroupedWeight.of(layout, narrow, narrow.new_ones(outputs)), lanes, gated)
        return pack_tiles(weight.values.float(), lanes, Arithmetic.FLOATS, gated)


def fastest_product(linear: Linear, placement: Placement, packer: Packer | None) -> tuple[str, Product]:
    """Choose how a map of one format runs by itself, outside a native layer. Also returns the path's name."""
    dtype, on_cpu = placement.dtype, placement.device.type == "cpu"
    in_bfloat16 = on_cpu and dtype is torch.bfloat16 and cpu_has_bf16()
    # oneDNN can use AMX, but beside quantised layers the activations are float32, which it would refuse.
    amx = in_bfloat16 and cpu_has_amx() and not placement.quantization
    if packer and not amx:
        return "the native kernel", packer.pack(linear)
    if isinstance(weight := loaded(linear.weight), GroupedWeight):
        if not on_cpu and (product := checked_product(weight, linear.bias, placement)):
            return "Triton over quantised weights", product
        return "torch, which widens them in every call", WideningLinear(weight, linear.bias)
    if on_cpu and (in_bfloat16 or dtype is torch.float32) and torch.backends.mkldnn.is_available():
        return "oneDNN over packed weights", OneDnnLinear(weight.floats(dtype), linear.bias)
    return "torch", TorchLinear(weight.floats(dtype), linear.bias)


def exactly(values: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The same values in a narrower dtype, or `None` if any would be rounded."""
    narrow = values.to(dtype)
    return narrow if narrow is values or torch.equal(narrow.to(values.dtype), values) else None
