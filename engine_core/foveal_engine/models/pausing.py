"""Encode with transformers' own tower, and pause between its layers so that running streams go on.

Each unit is encoded in a greenlet, which a hook leaves before every layer. All of it is on one thread.
"""

from collections.abc import Callable, Sequence
from typing import Any

import greenlet
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook

from foveal_engine.kernels.device import Placement
from foveal_engine.layers.lora import LoadedAdapter
from foveal_engine.models.base import Module, Tower
from foveal_shared.messages import Pixels


class _Encoding(greenlet.greenlet):
    """One unit on its way through the tower."""


class PausingEncoder:
    shares_passes = False

    def __init__(self, model: Module, tower: Tower, placement: Placement) -> None:
        self._model, self._tower, self._placement = model, tower, placement
        layers = _layers_of(model)
        self._layers = max(len(layers), 1)
        self._row_flops = 2 * tower.patches_per_row * sum(weight.numel() for weight in layers.parameters())
        for layer in layers[1:]:
            layer.register_forward_pre_hook(_pause)

    def flops(self, rows: int) -> float:
        return rows * self._row_flops

    def stages(self, rows: int) -> int:
        return self._layers

    def run(
        self,
        values: Sequence[Any],
        start: float,
        stop: float,
        progress: Callable[[], None],
        adapter: LoadedAdapter | None = None,
    ) -> list[Any]:
        """A tower may skip layers, or pass through them again. So it ends early, or in the last stage."""
        (given,), layers = values, round(stop * self._layers) - round(start * self._layers)
        value = given if start else _Encoding(lambda: self._encode(given))
        # One layer can take long on a large picture, so each of its modules counts as progress.
        with register_module_forward_hook(lambda *unused: progress()):
            while isinstance(value, _Encoding) and (layers > 0 or stop == 1):
                rows, layers = value.switch(), layers - 1
                value = rows if value.dead else value
        return [value]

    def _encode(self, pixels: Pixels) -> Tensor:
        rows = self._tower.encode(self._model, pixels, self._placement)
        if len(rows) != pixels.unit.rows:
            raise ValueError(f"a unit is said to have {pixels.unit.rows} rows, but gives {len(rows)}")
        return rows.clone()  # a view would keep more memory than the cache counts


def _pause(*unused: object) -> None:
    if isinstance(current := greenlet.getcurrent(), _Encoding) and current.parent is not None:
        current.parent.switch()


def _layers_of(model: Module) -> torch.nn.ModuleList:
    """The largest list of layers outside the decoder."""
    decoder = set(model.get_decoder().modules())
    lists = [m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and m not in decoder]
    return max(
        lists, key=lambda layers: (len(layers), len(list(layers.parameters()))), default=torch.nn.ModuleList()
    )
