"""Read a checkpoint's tensors by name, as operators."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.grouped import GroupedWeight
from foveal_engine.kernels.packed_cache import PackedCache
from foveal_engine.layers import Convolve, Linear, Norm
from foveal_engine.layers.base import Branch, Layer
from foveal_engine.layers.builder import LayerBuilder
from foveal_engine.layers.linear import Product
from foveal_engine.layers.lora import Site
from foveal_engine.layers.recurrent import StateLayout
from foveal_engine.layers.stored import StoredWeight
from foveal_engine.layers.table import Table
from foveal_engine.layers.tower import TowerLayer
from foveal_engine.layers.weight import FloatWeight, LoadedWeight
from foveal_engine.models.files import open_files
from foveal_engine.models.files.base import TensorFiles


@dataclass(frozen=True)
class Weights:
    """The tensors whose names begin with a prefix, on the device. Every name given here follows it."""

    placement: Placement
    builder: LayerBuilder
    _files: TensorFiles
    _prefix: str = ""

    @classmethod
    def open(cls, source: Path | TensorFiles, placement: Placement, cache: PackedCache | None = None) -> Self:
        files = open_files(source) if isinstance(source, Path) else source
        if files.is_quantised:
            if placement.quantization:
                raise ValueError("the checkpoint is quantised already, so leave out --quantization")
            placement = replace(placement, quantization="quantised weights")
        return cls(placement, LayerBuilder(placement, cache), files)

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._files.names

    def __getitem__(self, name: str) -> Tensor:
        return self._tensor(name).to(self.placement.device, self.placement.dtype)

    def under(self, name: str) -> Self:
        return replace(self, _prefix=f"{self._prefix}{name}.")

    def holding(self, name: str) -> Self:
        """The outermost part with a tensor of this name. Prefixes vary between checkpoints."""
        found = (full.removesuffix(name) for full in self._files.names if f".{full}".endswith(f".{name}"))
        return replace(self, _prefix=min(found, key=len, default=""))

    def shape(self, name: str) -> tuple[int, ...]:
        return self._files.shape(self._prefix + name)

    def floats(self, name: str) -> Tensor:
        """A tensor in float32, whatever the dtype."""
        return self._tensor(name).to(self.placement.device, torch.float32)

    def stored(self, name: str) -> Tensor:
        """A tensor in the dtype, or at 16 bits if that is what the file has."""
        return self._placed(self._tensor(name))

    def matrix(self, *names: str) -> StoredWeight:
        """The named tensors as one `[outputs, inputs]`, which is read when it is needed."""

        def placed(weight: LoadedWeight) -> LoadedWeight:
            if isinstance(weight, GroupedWeight):
                return weight.to(self.placement.device)
            return FloatWeight(self._placed(weight.values))

        return StoredWeight.joined(self._files.matrix(self._prefix + name) for name in names).changed(placed)

    def linear(self, *names: str) -> Linear:
        """One linear map for all the named ones, which share an input. Their outputs come side by side."""
        bias = torch.cat([self[f"{name}.bias"] for name in names]) if f"{names[0]}.bias" in self else None
        weight = self.matrix(*(f"{name}.weight" for name in names))
        modules = tuple((self._prefix + name, self.shape(f"{name}.weight")[0]) for name in names)
        return Linear(weight, bias, " with ".join(names), site=Site(modules, weight.inputs))

    def table(self, name: str) -> Table:
        return self.builder.table(self.matrix(f"{name}.weight"))

    def layer_norm(self, name: str, eps: float) -> Norm:
        weight, bias = (self[f"{name}.{part}"].to(self.builder.dtype) for part in ("weight", "bias"))
        return Norm(weight, bias, eps, name)

    def rms_norm(self, name: str, eps: float) -> Norm:
        return Norm(self[f"{name}.weight"].to(self.builder.dtype), None, eps, name)

    def offset_norm(self, name: str, eps: float) -> Norm:
        """An RMS norm whose weight is stored as its difference from one.

        The sum stays in float32, as in transformers. At 16 bits it would lose most of the difference.
        """
        return Norm(1 + self[f"{name}.weight"].float(), None, eps, name)

    def convolution(self, name: str, layout: StateLayout, with_silu: bool = False) -> Convolve:
        """A causal convolution of each channel by itself. Its state is added to `layout`."""
        weight = self.floats(f"{name}.weight").flatten(1).T.contiguous()
        bias = self.floats(f"{name}.bias") if f"{name}.bias" in self else torch.zeros_like(weight[0])
        return Convolve(layout.add(weight[1:].numel()), weight, bias, with_silu)

    def product(self, name: str) -> Product:
        """A linear map that is ready to run by itself, outside a layer."""
        return self.builder.product(self.linear(name))

    def layer(
        self, width: int, branches: Sequence[Branch], scale: float = 1, is_counted: bool = True
    ) -> Layer:
        return self.builder.layer(self._prefix.removesuffix("."), width, branches, scale, is_counted)

    def tower_layer(self, width: int, branches: Sequence[Branch]) -> TowerLayer:
        return self.builder.tower_layer(self._prefix.removesuffix("."), width, branches)

    def _tensor(self, name: str) -> Tensor:
        values: Tensor = torch.atleast_1d(self._files.tensor(self._prefix + name))
        return values

    def _placed(self, values: Tensor) -> Tensor:
        """Move to the device and dtype. 16-bit weights stay so in float32, since the kernels widen them."""
        is_exact = values.itemsize == 2 and self.placement.dtype is torch.float32
        return values.to(self.placement.device, values.dtype if is_exact else self.placement.dtype)
