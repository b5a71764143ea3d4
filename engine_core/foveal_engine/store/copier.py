"""Turn KV blocks, states and units' rows into the bodies of entries, and back. A body is bare numbers."""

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

BlockTables = Sequence[Sequence[int]]


class Copier:
    """Whatever takes or gives a tensor must be called on the runner's thread.

    A block's body has its layers in the model's order, however they are grouped in memory.
    """

    def __init__(self, model: Model, cache: KVCache) -> None:
        self._model, self._dtype, self._device = model, cache.dtype, cache.device
        self._states, self.state_bytes = cache.states, cache.shape.state_bytes
        self._layers = [cache[layer].unflatten(0, (-1, BLOCK_TOKENS)) for layer in range(cache.shape.layers)]
        every = [(layer, group) for layer, (group, _) in enumerate(cache.shape.places)]
        full = [(layer, group) for layer, group in every if not cache.shape.groups[group].slides]
        self._parts = {True: every, False: full}  # a body's layers and their groups, by `StoredBlock.whole`
        self._widths = [BLOCK_TOKENS * spec.width for spec in cache.shape.attention]

    def block_bytes(self, whole: bool = True) -> int:
        return sum(self._widths[layer] for layer, _ in self._parts[whole]) * self._dtype.itemsize

    def rows_bytes(self, unit: Unit) -> int:
        return math.prod(self._model.entry_shape(unit.rows)) * self._dtype.itemsize

    @torch.inference_mode()
    def blocks(self, tables: BlockTables, blocks: Sequence[StoredBlock]) -> list[memoryview]:
        return [_bytes_of(torch.cat(self._views(tables, block)).cpu()) for block in blocks]

    @torch.inference_mode()
    def fill(self, tables: BlockTables, blocks: Sequence[StoredBlock], bodies: Sequence[memoryview]) -> None:
        """Fill as many of the blocks as there are bodies. A layer whose window has passed takes nothing."""
        for block, body in zip(blocks, bodies, strict=False):
            parts = self._parts[block.whole]
            values = self._tensor(body, (-1,)).split([self._widths[layer] for layer, _ in parts])
            for (layer, group), value in zip(parts, values, strict=True):
                if (number := tables[group][block.number]) != NO_BLOCK:
                    into = self._layers[layer][number]
                    into.copy_(value.view_as(into))

    @torch.inference_mode()
    def state(self, slot: int) -> memoryview:
        """A copy, since the slot may be another request's before the store has taken it."""
        return _bytes_of(self._states[slot].to("cpu", copy=True))

    @torch.inference_mode()
    def fill_state(self, slot: int, body: memoryview) -> None:
        self._states[slot] = _read(body, self._states.dtype)

    @torch.inference_mode()
    def body_of(self, unit: Unit, value: Tensor) -> memoryview:
        if (value.dtype, value.shape) != (self._dtype, self._model.entry_shape(unit.rows)):
            raise ValueError(f"{unit.rows} rows came as {value.dtype} of shape {tuple(value.shape)}")
        return _bytes_of(value.cpu())

    @torch.inference_mode()
    def rows(self, bodies: Mapping[Unit, memoryview]) -> list[Rows]:
        shape = self._model.entry_shape
        return [Rows(unit, self._tensor(body, shape(unit.rows))) for unit, body in bodies.items()]

    def _views(self, tables: BlockTables, block: StoredBlock) -> list[Tensor]:
        """The block's numbers in each layer of its body."""
        parts = self._parts[block.whole]
        return [self._layers[layer][tables[group][block.number]].flatten() for layer, group in parts]

    def _tensor(self, body: memoryview, shape: Sequence[int]) -> Tensor:
        return _read(body, self._dtype).view(*shape).to(self._device)


def _read(body: memoryview, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(body.nbytes // dtype.itemsize, dtype=dtype)
    _bytes_of(tensor)[:] = body
    return tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return memoryview(tensor.reshape(-1).view(torch.uint8).numpy().data)
