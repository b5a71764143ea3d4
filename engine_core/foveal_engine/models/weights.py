"""Read a checkpoint's tensors by name, and turn them into layers."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from foveal_engine.kernels.blocks import Dense, Norm
from foveal_engine.kernels.choice import LayerMaker
from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.linear import Linear
from foveal_shared.weights import weight_files

_MOST_MAPPED_BYTES = 64 * 2**20  # reopening a file lets go of its pages, but parses its header again


class Weights:
    """Tensors are copied out one at a time, so the peak is about one layer more than the model."""

    def __init__(self, folder: Path, placement: Placement) -> None:
        self.placement = placement
        self.make = LayerMaker(placement)
        self._folder = folder
        self._file_of: dict[str, Path] = {}
        self._open: dict[Path, safe_open] = {}
        self._mapped_bytes = 0
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    self._file_of.update(dict.fromkeys(file.keys(), path))
            except (OSError, SafetensorError) as error:
                raise ValueError(f"cannot read the weights in {path}: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def __getitem__(self, name: str) -> Tensor:
        return self._joined([name])

    def prefix_of(self, name: str) -> str:
        """The shortest, if any. It varies with the family, and with the transformers that saved it."""
        found = (own.removesuffix(name) for own in self._file_of if f".{own}".endswith(f".{name}"))
        return min(found, key=len, default="")

    def dense(self, *names: str) -> Dense:
        """One layer for all the named ones, which share an input. Their outputs come side by side."""
        weight = self._joined(f"{name}.weight" for name in names).flatten(1)
        bias = self._joined(f"{name}.bias" for name in names) if f"{names[0]}.bias" in self else None
        return Dense(weight, bias)

    def linear(self, name: str) -> Linear:
        dense = self.dense(name)
        return self.make.linear(dense.weight, dense.bias)

    def layer_norm(self, name: str, eps: float) -> Norm:
        return Norm(self[f"{name}.weight"], self[f"{name}.bias"], eps).to(self.make.dtype)

    def rms_norm(self, name: str, eps: float) -> Norm:
        return Norm(self[f"{name}.weight"], None, eps).to(self.make.dtype)

    def _joined(self, names: Iterable[str]) -> Tensor:
        """The named tensors, one after another. Joining them is also the copy out of the mapped file."""
        return torch.cat([self._mapped(name) for name in names]).to(
            self.placement.device, self.placement.dtype
        )

    def _mapped(self, name: str) -> Tensor:
        if name not in self._file_of:
            raise ValueError(f"the weights in {self._folder} have no tensor {name}")
        path = self._file_of[name]
        if path not in self._open or self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._open, self._mapped_bytes = {path: safe_open(path, "pt")}, 0
        tensor: Tensor = self._open[path].get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        return tensor
