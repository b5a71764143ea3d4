"""Turn KV blocks and units' rows into the bodies of entries, and back. A body is a tensor's bare bytes."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foveal_engine.kernels.kv_cache import KVCache
from foveal_engine.models.base import Model
from foveal_engine.scheduler.cache.encoder import Rows
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, NO_BLOCK
from foveal_engine.scheduler.transfers import StoredBlock
from foveal_shared.messages import Unit

Tables = Sequence[Sequence[int]]


class Copier:
    """Whatever takes or gives a tensor must be called on the runner's thread.

    A block's body has its layers in the model's order, however they are grouped in memory.
    """

    def __init__(self, model: Model, cache: KVCache) -> None:
        self._model, self._dtype, self._device = model, cache.dtype, cache.device
        self._memory = cache.memory.unflatten(1, (-1, BLOCK_TOKENS))
        full = [(group, place) for group, place in cache.places if not cache.shape.groups[group].slides]
        self._places = {True: cache.places, False: full}  # by `StoredBlock.whole`

    def block_bytes(self, whole: bool = True) -> int:
        return len(self._places[whole]) * math.prod(self._memory.shape[2:]) * self._dtype.itemsize

    def rows_bytes(self, unit: Unit) -> int:
        return math.prod(self._model.entry_shape(unit.rows)) * self._dtype.itemsize

    @torch.inference_mode()
    def blocks(self, tables: Tables, blocks: Sequence[StoredBlock]) -> list[memoryview]:
        return [_bytes_of(self._memory[self._locate(tables, block)[1:]].cpu()) for block in blocks]

    @torch.inference_mode()
    def fill(self, tables: Tables, blocks: Sequence[StoredBlock], bodies: Sequence[memoryview]) -> None:
        """Fill as many of the blocks as there are bodies. A layer whose window has passed takes nothing."""
        for block, body in zip(blocks, bodies, strict=False):
            layers, places, numbers = self._locate(tables, block)
            self._memory[places, numbers] = self._tensor(body, (-1, *self._memory.shape[2:]))[layers]

    @torch.inference_mode()
    def body_of(self, unit: Unit, value: Tensor) -> memoryview:
        if (value.dtype, value.shape) != (self._dtype, self._model.entry_shape(unit.rows)):
            raise ValueError(f"{unit.rows} rows came as {value.dtype} of shape {tuple(value.shape)}")
        return _bytes_of(value.cpu())

    @torch.inference_mode()
    def rows(self, bodies: Mapping[Unit, memoryview]) -> list[Rows]:
        shape = self._model.entry_shape
        return [Rows(unit, self._tensor(body, shape(unit.rows))) for unit, body in bodies.items()]

    def _locate(self, tables: Tables, block: StoredBlock) -> tuple[Tensor, ...]:
        """For the body's layers that the request holds: their indices, and where in memory they lie."""
        found = [
            (layer, place, tables[group][block.number])
            for layer, (group, place) in enumerate(self._places[block.whole])
            if tables[group][block.number] != NO_BLOCK
        ]
        return torch.tensor(found, device=self._device).unbind(1)

    def _tensor(self, body: memoryview, shape: Sequence[int]) -> Tensor:
        tensor = torch.empty(body.nbytes // self._dtype.itemsize, dtype=self._dtype)
        _bytes_of(tensor)[:] = body
        return tensor.view(*shape).to(self._device)


def _bytes_of(tensor: Tensor) -> memoryview:
    return memoryview(tensor.reshape(-1).view(torch.uint8).numpy().data)
