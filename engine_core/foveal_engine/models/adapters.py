"""Load LoRA adapters for a model, and keep those that are in use."""

import math
from collections.abc import Collection, Iterable
from functools import cache, partial
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from foveal_engine.kernels.device import Placement
from foveal_engine.layers.lora import LoadedAdapter, Sites, Update
from foveal_engine.models.files import open_files
from foveal_shared.adapters import Adapter, Array, Changes, module_name

_IDLE_BYTES = 2**30  # past this, adapters that the running step does not need are dropped, oldest first


class Adapters:
    """`sites` is `None` for a model that is not on the tuned path."""

    def __init__(self, sites: Sites | None, folder: Path, placement: Placement) -> None:
        self._sites, self._folder, self._device = sites, folder, placement.device
        self._loaded: dict[str, LoadedAdapter] = {}  # by path, the most recently used last

    def __getitem__(self, adapter: Adapter) -> LoadedAdapter:
        return self._loaded[adapter.path]

    def load(self, adapter: Adapter) -> None:
        """Raises `ValueError` if the adapter does not fit the model."""
        known = self._loaded.pop(adapter.path, None)
        self._loaded[adapter.path] = known or self._read(adapter)

    def trim(self, needed: Collection[Adapter]) -> None:
        paths = {adapter.path for adapter in needed}
        idle = {path: loaded.nbytes for path, loaded in self._loaded.items() if path not in paths}
        excess = sum(idle.values()) - _IDLE_BYTES
        for path, size in idle.items():
            if excess <= 0:
                return
            del self._loaded[path]
            excess -= size

    @torch.inference_mode()
    def _read(self, adapter: Adapter) -> LoadedAdapter:
        if self._sites is None:
            raise _refusal(adapter, "needs the tuned path, which this model does not take")
        changes = msgspec.msgpack.decode(Path(adapter.path).read_bytes(), type=Changes)
        shapes, files = self._sites.shapes(), cache(partial(open_files, self._folder))
        modules = {module_name(name): name for name in shapes}
        if others := [name for name in changes if name not in modules]:
            raise _refusal(adapter, f"changes {_some(others)}, which takes no adapter here")
        updates = {}
        for short, change in changes.items():
            name, down, up = modules[short], _floats(change.down), _floats(change.up) * change.scale
            if (shape := (len(up), down.shape[1])) != shapes[name]:
                cause = (
                    f"is for another model: its {short} has the shape {shape}, and this one's {shapes[name]}"
                )
                raise ValueError(f"the adapter {adapter.name!r} {cause}")
            gains = None
            if change.lengths:
                weight = files().matrix(f"{name}.weight").floats(torch.float32)
                gains = _floats(change.lengths).flatten() / torch.addmm(weight, up, down).norm(dim=1)
            updates[name] = Update(down, up, gains)
            if not all(part is None or part.isfinite().all() for part in updates[name]):
                raise ValueError(f"the adapter {adapter.name!r} has values in {short} that are not finite")
        return LoadedAdapter(updates, self._sites, self._device)


def _floats(array: Array) -> Tensor:
    """Read an array as a matrix. A convolution over whole patches is a linear map, so it is one too."""
    values = torch.frombuffer(bytearray(array.data), dtype=getattr(torch, array.dtype))
    return values.view(array.shape[0], math.prod(array.shape[1:])).float()


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return first + f" (and {len(others)} more)" * bool(others)


def _refusal(adapter: Adapter, cause: str) -> ValueError:
    advice = "if it is for this model, merge it with PEFT's merge_and_unload and serve the result"
    return ValueError(f"the adapter {adapter.name!r} {cause}; {advice}")
