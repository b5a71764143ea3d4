"""Turn KV blocks and units' rows into the bodies of entries, and back. A body is a tensor's bare bytes."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foveal_engine.models.base import Model
from foveal_engine.scheduler.cache.encoder import Rows
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS
from foveal_shared.messages import Unit


class Copier:
    """Whatever takes or gives a tensor must be called on the runner's thread."""

    def __init__(self, model: Model, cache: Tensor) -> None:
        self._model, self._dtype, self._device = model, cache.dtype, cache.device
        self._blocks = cache.unflatten(1, (-1, BLOCK_TOKENS)).transpose(0, 1)
        self.block_bytes = model.kv_shape.block_bytes(cache.dtype)

    def rows_bytes(self, unit: Unit) -> int:
        return math.prod(self._model.entry_shape(unit.rows)) * self._dtype.itemsize

    @torch.inference_mode()
    def blocks(self, blocks: Sequence[int]) -> list[memoryview]:
        return [_bytes_of(block) for block in self._blocks[list(blocks)].cpu()]

    @torch.inference_mode()
    def fill(self, blocks: Sequence[int], bodies: Sequence[memoryview]) -> None:
        """As many of the blocks as there are bodies."""
        for block, body in zip(blocks, bodies, strict=False):
            self._blocks[block] = self._tensor(body, self._blocks.shape[1:])

    @torch.inference_mode()
    def body_of(self, unit: Unit, value: Tensor) -> memoryview:
        if (value.dtype, value.shape) != (self._dtype, self._model.entry_shape(unit.rows)):
            raise ValueError(f"{unit.rows} rows came as {value.dtype} of shape {tuple(value.shape)}")
        return _bytes_of(value.cpu())

    @torch.inference_mode()
    def rows(self, bodies: Mapping[Unit, memoryview]) -> list[Rows]:
        shape = self._model.entry_shape
        return [Rows(unit, self._tensor(body, shape(unit.rows))) for unit, body in bodies.items()]

    def _tensor(self, body: memoryview, shape: Sequence[int]) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype)
        _bytes_of(tensor)[:] = body
        return tensor.to(self._device)


def _bytes_of(tensor: Tensor) -> memoryview:
    return memoryview(tensor.reshape(-1).view(torch.uint8).numpy().data)
