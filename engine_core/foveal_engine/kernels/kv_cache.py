"""The KV cache's memory, where each layer's keys and values lie in it, and the recurrent states' slots."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import gcd
from typing import NamedTuple, Self

import torch
from torch import Tensor

from foveal_engine.kernels.device import Placement
from foveal_engine.scheduler.cache.groups import Group, group_layers
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, blocks_for


@dataclass(frozen=True)
class KVSpec:
    """One layer that keeps keys and values."""

    heads: int
    head_size: int
    window: int | None = None  # how many positions a token sees, its own included
    causal: bool = False  # even for media whose rows see one another in the other layers

    @property
    def width(self) -> int:
        """The numbers that it keeps for each position."""
        return 2 * self.heads * self.head_size


@dataclass(frozen=True)
class KVShape:
    """What a decoder's layers keep of a request."""

    attention: tuple[KVSpec, ...]  # only the layers that keep their own keys and values
    states: tuple[int, ...] = ()  # for each recurrent state, its count of float32 values

    @classmethod
    def uniform(cls, windows: Iterable[int | None], heads: int, head_size: int) -> Self:
        """Describe layers that differ only in their windows."""
        return cls(tuple(KVSpec(heads, head_size, window) for window in windows))

    @property
    def layers(self) -> int:
        return len(self.attention)

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(spec.window for spec in self.attention)

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        return group_layers(self.windows, [spec.width for spec in self.attention])

    @cached_property
    def places(self) -> list[tuple[int, int]]:
        """For each layer: its group, and how many numbers of a position the group's earlier layers take."""
        found: dict[int, tuple[int, int]] = {}
        for number, group in enumerate(self.groups):
            offsets = accumulate((self.attention[layer].width for layer in group.layers), initial=0)
            found |= {layer: (number, offset) for layer, offset in zip(group.layers, offsets, strict=False)}
        return [found[layer] for layer in range(self.layers)]

    @property
    def block_width(self) -> int:
        """The numbers that a block has for each position."""
        return max(sum(self.attention[layer].width for layer in group.layers) for group in self.groups)

    @property
    def slot_stride(self) -> int:
        """The narrowest rows into which a position's numbers can be cut without cutting a layer."""
        parts = [(offset, spec.width) for (_, offset), spec in zip(self.places, self.attention, strict=True)]
        whole, step = self.block_width, gcd(*(width for _, width in parts))
        return next(
            row
            for row in range(step, whole + 1, step)
            if whole % row == 0 and all(offset % row + width <= row for offset, width in parts)
        )

    def block_bytes(self, dtype: torch.dtype) -> int:
        return BLOCK_TOKENS * self.block_width * dtype.itemsize

    @property
    def state_bytes(self) -> int:
        """The size of one slot of `KVCache.states`."""
        return sum(self.states) * torch.float32.itemsize


class LayerKind(NamedTuple):
    """Layers that agree in these share a step's tables."""

    group: int
    window: int | None
    causal: bool


class KVCache:
    """`cache[layer]` is `[slots, key heads then value heads, head size]`. No slot is read unwritten.

    Layers of different groups share memory, and keep apart by holding different blocks. Narrow layers lie
    side by side in the rows of wide ones, so a layer's slots are `slot_stride` numbers apart.

    `states` is float32 `[state slots, values]`, with the states of `KVShape.states` one after another.
    """

    def __init__(self, shape: KVShape, blocks: int, placement: Placement, state_slots: int = 0) -> None:
        self.shape, self.blocks = shape, blocks
        self.dtype, self.device = placement.dtype, placement.device
        self.slot_stride = shape.slot_stride
        size = (shape.block_width // self.slot_stride, blocks * BLOCK_TOKENS, self.slot_stride)
        self.memory = torch.empty(size, dtype=self.dtype, device=self.device)
        self.states = torch.empty((state_slots, sum(shape.states)), dtype=torch.float32, device=self.device)
        self.kinds: list[LayerKind] = []
        self._layers: list[Tensor] = []
        for (group, offset), spec in zip(shape.places, shape.attention, strict=True):
            plane, column = divmod(offset, self.slot_stride)
            columns = self.memory[plane, :, column : column + spec.width]
            self.kinds.append(LayerKind(group, spec.window, spec.causal))
            self._layers.append(columns.unflatten(1, (2 * spec.heads, spec.head_size)))
        self.addresses = [layer.data_ptr() for layer in self._layers]

    @classmethod
    def for_one_request(
        cls, shape: KVShape, tokens: int, placement: Placement, state_slots: int = 2
    ) -> tuple[Self, list[range]]:
        """A cache and block tables that hold so many tokens, for running a decoder without the scheduler."""
        each = blocks_for(tokens)
        tables = [range(group * each, (group + 1) * each) for group in range(len(shape.groups))]
        return cls(shape, len(tables) * each, placement, state_slots), tables

    def state(self, index: int) -> Tensor:
        """One recurrent mixer's part of every slot, as `[state slots, its values]`."""
        sizes = self.shape.states
        return self.states.narrow(1, sum(sizes[:index]), sizes[index])

    def copy_block(self, source: int, target: int) -> None:
        blocks = self.memory.unflatten(1, (-1, BLOCK_TOKENS))
        blocks[:, target] = blocks[:, source]

    def __getitem__(self, layer: int) -> Tensor:
        return self._layers[layer]
