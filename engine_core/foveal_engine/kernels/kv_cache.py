"""The KV cache's memory, and where each layer's keys and values lie in it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from foveal_engine.kernels.device import Placement
from foveal_engine.scheduler.cache.groups import Group, group_layers
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, blocks_for


@dataclass(frozen=True)
class KVShape:
    """What a decoder's layers keep for each position."""

    windows: tuple[int | None, ...]  # by layer: how many positions a token sees, its own included
    heads: int
    head_size: int

    @property
    def layers(self) -> int:
        return len(self.windows)

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        return group_layers(self.windows)

    @property
    def group_size(self) -> int:
        return len(self.groups[0].layers)

    def block_bytes(self, dtype: torch.dtype) -> int:
        return self.group_size * BLOCK_TOKENS * 2 * self.heads * self.head_size * dtype.itemsize


class KVCache:
    """`cache[layer]` is `[slots, key heads then value heads, head size]`. No slot is read unwritten.

    Layers of different groups share that tensor, and keep apart by holding different blocks.
    """

    def __init__(self, shape: KVShape, blocks: int, placement: Placement) -> None:
        self.shape, self.blocks = shape, blocks
        self.dtype, self.device = placement.dtype, placement.device
        size = (shape.group_size, blocks * BLOCK_TOKENS, 2 * shape.heads, shape.head_size)
        self.memory = torch.empty(size, dtype=self.dtype, device=self.device)
        found = {
            layer: (number, place)
            for number, group in enumerate(shape.groups)
            for place, layer in enumerate(group.layers)
        }
        self.places = [found[layer] for layer in range(shape.layers)]  # its group, and its place in that
        # Layers with the same group and window can share a step's tables.
        self.kinds = [(group, window) for (group, _), window in zip(self.places, shape.windows, strict=True)]
        self._layers = [self.memory[place] for _, place in self.places]
        self.addresses = [layer.data_ptr() for layer in self._layers]

    @classmethod
    def for_one_request(cls, shape: KVShape, tokens: int, placement: Placement) -> tuple[Self, list[range]]:
        """A cache and block tables that hold so many tokens, for running a decoder without the scheduler."""
        each = blocks_for(tokens)
        tables = [range(group * each, (group + 1) * each) for group in range(len(shape.groups))]
        return cls(shape, len(tables) * each, placement), tables

    def __getitem__(self, layer: int) -> Tensor:
        return self._layers[layer]
