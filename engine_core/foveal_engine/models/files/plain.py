"""Read safetensors files."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from foveal_engine.layers.stored import FLOATS, StoredWeight
from foveal_engine.layers.weight import FloatWeight
from foveal_shared.weights import weight_files

_MOST_MAPPED_BYTES = 64 * 2**20  # reopening a file lets go of its pages, but parses its header again
_FLOATS = ("F64", "F32", "F16", "BF16")


class PlainFiles:
    """Few pages are mapped at a time, so loading takes little memory."""

    is_quantised = False

    def __init__(self, folder: Path) -> None:
        self.names: dict[str, tuple[Path, tuple[int, ...], str]] = {}
        self._folder = folder
        self._open: dict[Path, safe_open] = {}
        self._mapped_bytes = 0
        for path in weight_files(folder):
            try:
                with safe_open(path, "np") as file:  # torch would fail to map a file larger than the memory
                    for name in file.keys():  # noqa: SIM118
                        part = file.get_slice(name)
                        self.names[name] = path, tuple(part.get_shape()), part.get_dtype()
            except (OSError, SafetensorError) as error:
                raise ValueError(f"cannot read the weights in {path}: {error}") from error

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name)[1]

    def dtype(self, name: str) -> str:
        """As safetensors names it."""
        return self._entry(name)[2]

    def tensor(self, name: str) -> Tensor:
        return self.part(name, ...)

    def matrix(self, name: str) -> StoredWeight:
        shape = self.shape(name)
        if self.dtype(name) not in _FLOATS or len(shape) < 2:
            raise ValueError(
                f"the tensor {name} is {self.dtype(name)} of shape {shape}, and no matrix of floats"
            )
        leading = 2 if len(shape) == 3 and ".experts." in name else 1
        sides = math.prod(shape[:leading]), math.prod(shape[leading:])
        return StoredWeight.of(*sides, FLOATS, lambda rows: FloatWeight(self.part(name, rows, sides)))

    def part(self, name: str, index: Any, shape: tuple[int, ...] | None = None) -> Tensor:
        """Copy a part of a tensor out of its file. The index applies to `shape`, if one is given."""
        path = self._entry(name)[0]
        if path not in self._open or self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._open, self._mapped_bytes = {path: safe_open(path, "pt")}, 0
        mapped: Tensor = self._open[path].get_tensor(name)
        copy = (mapped.view(shape) if shape else mapped)[index].clone(memory_format=torch.contiguous_format)
        self._mapped_bytes += copy.nbytes
        return copy

    def _entry(self, name: str) -> tuple[Path, tuple[int, ...], str]:
        if name not in self.names:
            raise ValueError(f"the weights in {self._folder} have no tensor {name}")
        return self.names[name]
