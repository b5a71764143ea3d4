"""Read a checkpoint's tensors by name, as operators."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from foveal_engine.kernels.device import Placement
from foveal_engine.layers import Convolve, Linear, Norm
from foveal_engine.layers.base import Branch, Layer
from foveal_engine.layers.builder import LayerBuilder
from foveal_engine.layers.linear import Product
from foveal_engine.layers.recurrent import StateLayout
from foveal_engine.layers.tower import TowerLayer
from foveal_engine.layers.weight import FloatWeight
from foveal_shared.weights import weight_files

_MOST_MAPPED_BYTES = 64 * 2**20  # reopening a file lets go of its pages, but parses its header again


class _Files:
    """A checkpoint's safetensors files. Few pages are mapped at a time, so loading takes little memory."""

    def __init__(self, folder: Path) -> None:
        self.file_of: dict[str, Path] = {}
        self._folder = folder
        self._open: dict[Path, safe_open] = {}
        self._mapped_bytes = 0
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    self.file_of.update(dict.fromkeys(file.keys(), path))
            except (OSError, SafetensorError) as error:
                raise ValueError(f"cannot read the weights in {path}: {error}") from error

    def joined(self, names: Iterable[str]) -> Tensor:
        """Copy the named tensors out of their files, one after another along the first axis."""
        return torch.cat([torch.atleast_1d(self._mapped(name)) for name in names])

    def _mapped(self, name: str) -> Tensor:
        if name not in self.file_of:
            raise ValueError(f"the weights in {self._folder} have no tensor {name}")
        path = self.file_of[name]
        if path not in self._open or self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._open, self._mapped_bytes = {path: safe_open(path, "pt")}, 0
        tensor: Tensor = self._open[path].get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        return tensor


@dataclass(frozen=True)
class Weights:
    """The tensors whose names begin with a prefix, on the device. Every name given here follows it."""

    placement: Placement
    builder: LayerBuilder
    _files: _Files
    _prefix: str = ""

    @classmethod
    def open(cls, folder: Path, placement: Placement) -> Self:
        return cls(placement, LayerBuilder(placement), _Files(folder))

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._files.file_of

    def __getitem__(self, name: str) -> Tensor:
        return self._files.joined([self._prefix + name]).to(self.placement.device, self.placement.dtype)

    def under(self, name: str) -> Self:
        return replace(self, _prefix=f"{self._prefix}{name}.")

    def holding(self, name: str) -> Self:
        """The outermost part with a tensor of this name. Prefixes vary between checkpoints."""
        found = (full.removesuffix(name) for full in self._files.file_of if f".{full}".endswith(f".{name}"))
        return replace(self, _prefix=min(found, key=len, default=""))

    def floats(self, name: str) -> Tensor:
        """A tensor in float32, whatever the dtype."""
        return self._files.joined([self._prefix + name]).to(self.placement.device, torch.float32)

    def stored(self, *names: str) -> Tensor:
        """The named weights, one after another."""
        stored = self._files.joined(self._prefix + name for name in names)
        # A CPU computes in float32 from bfloat16 weights, so widening them here would only take memory.
        is_exact = stored.dtype is torch.bfloat16 and self.placement.dtype is torch.float32
        return stored.to(self.placement.device, stored.dtype if is_exact else self.placement.dtype)

    def matrix(self, *names: str) -> Tensor:
        """The named modules' weights as one `[outputs, inputs]`."""
        return self.stored(*(f"{name}.weight" for name in names)).flatten(1)

    def linear(self, *names: str) -> Linear:
        """One linear map for all the named ones, which share an input. Their outputs come side by side."""
        bias = torch.cat([self[f"{name}.bias"] for name in names]) if f"{names[0]}.bias" in self else None
        return Linear(FloatWeight(self.matrix(*names)), bias, " with ".join(names))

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

    def layer(self, width: int, branches: Sequence[Branch], scale: float = 1) -> Layer:
        return self.builder.layer(self._prefix.removesuffix("."), width, branches, scale)

    def tower_layer(self, width: int, branches: Sequence[Branch]) -> TowerLayer:
        return self.builder.tower_layer(self._prefix.removesuffix("."), width, branches)
