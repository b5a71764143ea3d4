"""Causal attention over the paged KV cache, in torch operators that run on any device."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from foveal_engine.kernels.device import Placement
from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, blocks_for

Slots = np.ndarray[tuple[int, ...], np.dtype[np.int64]]


class Attention(Protocol):
    """One step's attention over the KV cache. On the CPU it is a `PagedAttention`."""

    @property
    def positions(self) -> Tensor:
        """`[tokens]`: each one's place, plus its chunk's shift."""

    def __call__(self, layer: int, query: Tensor, keys_and_values: Tensor, scale: float) -> Tensor:
        """Store the new keys and values, and attend. `[tokens, heads, head size]` in, `[tokens, -1]` out."""


@dataclass(frozen=True)
class KVShape:
    layers: int
    heads: int
    head_size: int

    def block_bytes(self, dtype: torch.dtype) -> int:
        return self.layers * BLOCK_TOKENS * 2 * self.heads * self.head_size * dtype.itemsize

    def allocate(self, blocks: int, placement: Placement) -> list[Tensor]:
        """By layer."""
        return list(self.allocate_whole(blocks, placement))

    def allocate_whole(self, blocks: int, placement: Placement) -> Tensor:
        """`[layers, slots, key heads then value heads, head size]`. No slot is read unwritten."""
        shape = (self.layers, blocks * BLOCK_TOKENS, 2 * self.heads, self.head_size)
        return torch.empty(shape, dtype=placement.dtype, device=placement.device)


@dataclass(frozen=True)
class Masking:
    """How a model's attention departs from the causal."""

    windows: Sequence[int | None] = ()  # by layer: a token sees only so many places, its own included
    both_ways: bool = False  # the rows of a span also see its later ones

    def __bool__(self) -> bool:
        return self.both_ways or any(self.windows)


CAUSAL = Masking()


@dataclass(frozen=True)
class _Run:
    """A chunk of several tokens."""

    rows: slice
    slots: Tensor  # [context]
    mask: Tensor | None  # [tokens, context]; None when the chunk is the whole context, and causal

    def attend(self, query: Tensor, cache: Tensor, scale: float) -> Tensor:
        keys, values = cache.index_select(0, self.slots).transpose(0, 1).unsqueeze(1).chunk(2)
        # Key heads are the batch, and each is broadcast over its group of query heads without a copy.
        query = query[self.rows].unflatten(1, (len(keys), -1)).permute(1, 2, 0, 3)
        shape = (-1, query.shape[1], -1, -1)
        out = scaled_dot_product_attention(
            query,
            keys.expand(shape),
            values.expand(shape),
            self.mask,
            is_causal=self.mask is None,
            scale=scale,
        )
        return out.permute(2, 0, 1, 3).flatten(1)


@dataclass(frozen=True)
class _Singles:
    """Chunks of one token each, with their contexts padded to one length."""

    rows: Tensor | slice
    slots: Tensor  # [chunks * context]
    mask: Tensor | None  # [chunks, 1, 1, context]; None when nothing is padded

    def attend(self, query: Tensor, cache: Tensor, scale: float) -> Tensor:
        query = query[self.rows]
        chunks, _, head_size = query.shape
        context = cache.index_select(0, self.slots).view(chunks, -1, *cache.shape[1:])
        keys, values = context.transpose(1, 2).chunk(2, dim=1)
        # A group's query heads stand as the rows of one head, so each key is read once.
        query = query.view(chunks, keys.shape[1], -1, head_size)
        return scaled_dot_product_attention(query, keys, values, self.mask, scale=scale).flatten(1)


class PagedAttention:
    """One step's attention. The batch's tokens are its chunks laid end to end."""

    def __init__(
        self,
        cache: Sequence[Tensor],
        chunks: Sequence[Chunk],
        on_layer: Callable[[], None] = lambda: None,
        masking: Masking = CAUSAL,
    ) -> None:
        self._cache, self._chunks, self._on_layer, self._masking = cache, chunks, on_layer, masking
        self._plans: dict[int | None, tuple[Tensor, list[_Run | _Singles]]] = {}
        self._device, self._dtype = cache[0].device, cache[0].dtype
        positions = [p for chunk in chunks for p in range(chunk.start + chunk.shift, chunk.end + chunk.shift)]
        self.rows = len(positions)
        self.positions = self._upload(np.array(positions, dtype=np.int64))

    def __call__(self, layer: int, query: Tensor, keys_and_values: Tensor, scale: float) -> Tensor:
        self._on_layer()
        window = self._masking.windows[layer] if self._masking.windows else None
        if window not in self._plans:
            self._plans[window] = self._plan(window)
        cache, (written, groups) = self._cache[layer], self._plans[window]
        cache.index_copy_(0, written, keys_and_values)
        if len(groups) == 1:
            return groups[0].attend(query, cache, scale)
        out = query.new_empty(query.shape).flatten(1)
        for group in groups:
            out[group.rows] = group.attend(query, cache, scale)
        return out

    def addresses(self, layer: int, slot: tuple[int, int]) -> tuple[int, int]:
        """For a native layer, which attends by itself: where the step's table and the layer's cache lie."""
        self._on_layer()
        cache = self._cache[layer]
        if cache.shape[1:] != slot or self._dtype is torch.float16:
            raise ValueError(f"the layer cannot use a {self._dtype} cache of shape {tuple(cache.shape)}")
        return self._tables[0].buffer_info()[0], cache.data_ptr()

    @cached_property
    def _tables(self) -> "tuple[array[int], ...]":
        """The `step` of `cpu/layers.c`, then its chunks and blocks. Native code checks no index."""
        chunks, blocks, row = array("q"), array("q"), 0
        for chunk in self._chunks:
            if len(chunk.blocks) < blocks_for(chunk.end):
                raise IndexError(f"{len(chunk.blocks)} blocks cannot hold {chunk.end} tokens")
            chunks.extend((row, len(chunk.tokens), chunk.start, len(blocks)))
            blocks.extend(chunk.blocks)
            row += len(chunk.tokens)
        if min(blocks) < 0 or max(blocks) >= len(self._cache[0]) // BLOCK_TOKENS:
            raise IndexError("a block lies outside the KV cache")
        step = (chunks.buffer_info()[0], blocks.buffer_info()[0], len(self._chunks), row)
        return array("q", (*step, self._dtype is torch.bfloat16)), chunks, blocks

    def _plan(self, window: int | None) -> tuple[Tensor, list[_Run | _Singles]]:
        """The slots that the step writes, and its chunks in groups that attend together."""
        groups: list[_Run | _Singles] = []
        # Lengths within a factor of two share a group, so padding at most doubles the work.
        singles: defaultdict[int, dict[int, Slots]] = defaultdict(dict)
        written, row = [], 0
        for chunk in self._chunks:
            blocks = np.asarray(chunk.blocks, dtype=np.int64)
            slots = (blocks[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()[: chunk.end]
            written.append(slots[chunk.start :])
            slots = slots[max(chunk.start + 1 - window, 0) :] if window else slots
            if len(chunk.tokens) == 1:
                singles[max(len(slots), 64).bit_length()][row] = slots
            else:
                groups.append(self._run(row, chunk, slots, window))
            row += len(chunk.tokens)
        groups += [self._singles(contexts, row) for contexts in singles.values()]
        return self._upload(np.concatenate(written)), groups

    def _run(self, row: int, chunk: Chunk, slots: Slots, window: int | None) -> _Run:
        count, mask = len(chunk.tokens), None
        earlier = len(slots) - count
        if earlier or self._masking:
            hidden = torch.full((count, len(slots)), -torch.inf, dtype=self._dtype, device=self._device)
            mask = hidden.triu(earlier + 1)
            for feed in chunk.feeds if self._masking.both_ways else ():
                end = feed.offset + feed.length
                mask[feed.offset : end, : earlier + end] = 0
            if window:
                mask += hidden.tril_(earlier - window)
        return _Run(slice(row, row + count), self._upload(slots), mask)

    def _singles(self, contexts: dict[int, Slots], batch_rows: int) -> _Singles:
        lengths = np.array([len(slots) for slots in contexts.values()])
        # Padding repeats the request's own last slot. Another's could hold a NaN, which no mask removes.
        columns = np.arange(lengths.max())
        slots = np.concatenate([slots.take(columns, mode="clip") for slots in contexts.values()])
        mask = None
        if lengths.min() < lengths.max():
            padded = np.where(columns < lengths[:, None, None, None], 0.0, -np.inf)
            mask = torch.from_numpy(padded).to(self._device, self._dtype)
        rows = slice(None) if len(contexts) == batch_rows else self._upload(np.array(list(contexts)))
        return _Singles(rows, self._upload(slots), mask)

    def _upload(self, indices: Slots) -> Tensor:
        return torch.from_numpy(indices).to(self._device)
