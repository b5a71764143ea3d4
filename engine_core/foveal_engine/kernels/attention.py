"""A step's attention over the paged KV cache, in torch operators that run on any device."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from foveal_engine.kernels.kv_cache import KVCache, LayerKind
from foveal_engine.kernels.specs import Mix
from foveal_engine.kernels.states import StateBackend, StepStates
from foveal_engine.kernels.tables import (
    NO_WINDOW,
    Integers,
    append_blocks,
    first_visible,
    rotary_positions,
    visible_ends,
)
from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, blocks_for

Indices = NDArray[np.int64]


class AttentionBackend(Protocol):
    """One step's attention over the KV cache. On a CPU it is a `PagedAttention`."""

    @property
    def positions(self) -> Tensor:
        """Each token's rotary position: its place in its request, plus its chunk's shift."""

    @property
    def states(self) -> StateBackend:
        """The same step's recurrent mixers."""

    @property
    def mix(self) -> Mix | None:
        """Its kernel for experts, if it has one."""

    def __call__(self, layer: int, query: Tensor, keys_and_values: Tensor | None, scale: float) -> Tensor:
        """Store the new keys and values, and attend. `[tokens, heads, head size]` in, `[tokens, -1]` out.

        Without keys and values, attend to those that `layer` has stored earlier in this pass.
        """


@dataclass(frozen=True)
class _Run:
    """A chunk of several tokens."""

    rows: slice
    slots: Tensor  # [context]
    mask: Tensor | None  # [tokens, context]; None when the chunk is the whole context, and causal

    def attend(self, query: Tensor, cache: Tensor, scale: float) -> Tensor:
        keys, values = cache.index_select(0, self.slots).transpose(0, 1).unsqueeze(1).chunk(2)
        # Key heads are the batch, and each is broadcast over its group of query heads.
        query = query[self.rows].unflatten(1, (len(keys), -1)).permute(1, 2, 0, 3)
        keys, values = (part.expand(-1, query.shape[1], -1, -1) for part in (keys, values))
        if not query.is_cpu:  # CUDA's kernel misreads broadcast keys when a tile has a single query
            keys, values = keys.contiguous(), values.contiguous()
        is_causal = self.mask is None
        out = scaled_dot_product_attention(query, keys, values, self.mask, is_causal=is_causal, scale=scale)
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
    """One step's attention. The batch's tokens are its chunks laid end to end.

    With `both_ways`, the rows of a span also see its later rows. Tables are built once for each group of
    layers, when its first layer runs.
    """

    mix = None

    def __init__(
        self,
        cache: KVCache,
        chunks: Sequence[Chunk],
        on_layer: Callable[[], None] = lambda: None,
        both_ways: bool = False,
    ) -> None:
        self._cache, self._chunks, self._on_layer, self._both_ways = cache, chunks, on_layer, both_ways
        self._plans: dict[LayerKind, tuple[Tensor, list[_Run | _Singles]]] = {}
        self._tables: dict[LayerKind, tuple[Integers, ...]] = {}
        self._device, self._dtype = cache.device, cache.dtype
        self.positions = self._upload(np.array(rotary_positions(chunks), dtype=np.int64))
        self._rows = len(self.positions)
        self.states = StepStates(cache, chunks, on_layer)

    def __call__(self, layer: int, query: Tensor, keys_and_values: Tensor | None, scale: float) -> Tensor:
        self._on_layer()
        if (kind := self._cache.kinds[layer]) not in self._plans:
            self._plans[kind] = self._plan(*kind)
        cache, (written, parts) = self._cache[layer], self._plans[kind]
        if keys_and_values is not None:
            cache.index_copy_(0, written, keys_and_values)
        if len(parts) == 1:
            return parts[0].attend(query, cache, scale)
        out = query.new_empty(query.shape).flatten(1)
        for part in parts:
            out[part.rows] = part.attend(query, cache, scale)
        return out

    def addresses(self, layer: int, rows: int, heads: int, head_size: int) -> tuple[int, int]:
        """The addresses of the step's table and the layer's cache, for a native layer to attend by itself."""
        self._on_layer()
        spec = self._cache.shape.attention[layer]
        if (spec.heads, spec.head_size) != (heads, head_size) or self._dtype is torch.float16:
            raise ValueError(f"the layer cannot use a {self._dtype} cache of {spec}")
        if rows != self._rows:
            raise ValueError(f"the step has {self._rows} tokens, but the layer has {rows} rows")
        if (kind := self._cache.kinds[layer]) not in self._tables:
            self._tables[kind] = self._native_tables(*kind)
        return self._tables[kind][0].buffer_info()[0], self._cache.addresses[layer]

    def _native_tables(self, group: int, window: int | None, causal: bool) -> tuple[Integers, ...]:
        """The `step` of `cpu/layers.c`, then the arrays that it points to. Native code checks no index."""
        chunks, blocks, row = array("q"), array("q"), 0
        for chunk in self._chunks:
            first = append_blocks(blocks, chunk.tables[group], chunk, window)
            if chunk.drafts:  # each attends as it would in a step of its own, so that it rounds alike
                for place in range(len(chunk.tokens)):
                    chunks.extend((row + place, 1, chunk.start + place, first))
            else:
                chunks.extend((row, len(chunk.tokens), chunk.start, first))
            row += len(chunk.tokens)
        if min(blocks) < 0 or max(blocks) >= self._cache.blocks:
            raise IndexError("a block lies outside the KV cache")
        ends = array(
            "q", visible_ends(self._chunks, both_ways=True) if self._both_ways and not causal else ()
        )
        addresses = (table.buffer_info()[0] if table else 0 for table in (chunks, blocks, ends))
        step = (*addresses, len(chunks) // 4, self._dtype is torch.bfloat16, window or NO_WINDOW)
        return array("q", (*step, self._cache.slot_stride)), chunks, blocks, ends

    def _plan(self, group: int, window: int | None, causal: bool) -> tuple[Tensor, list[_Run | _Singles]]:
        """The slots that the step writes, and its chunks in parts that attend together."""
        parts: list[_Run | _Singles] = []
        # Lengths within a factor of two share a part, so padding at most doubles the work.
        singles: defaultdict[int, dict[int, Indices]] = defaultdict(dict)
        written, row = [], 0
        for chunk in self._chunks:
            first = first_visible(chunk, window)
            blocks = np.asarray(chunk.tables[group][first // BLOCK_TOKENS : blocks_for(chunk.end)], np.int64)
            slots = (blocks[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).ravel()
            slots = slots[first % BLOCK_TOKENS :][: chunk.end - first]
            written.append(slots[chunk.start - first :])
            if len(chunk.tokens) == 1:
                singles[max(len(slots), 64).bit_length()][row] = slots
            else:
                parts.append(self._run(row, chunk, slots, window, self._both_ways and not causal))
            row += len(chunk.tokens)
        parts += [self._singles(contexts, row) for contexts in singles.values()]
        return self._upload(np.concatenate(written)), parts

    def _run(self, row: int, chunk: Chunk, slots: Indices, window: int | None, both_ways: bool) -> _Run:
        count, mask = len(chunk.tokens), None
        earlier, spans = len(slots) - count, chunk.feeds if both_ways else ()
        if earlier or spans or count > (window or count):
            hidden = torch.full((count, len(slots)), -torch.inf, dtype=self._dtype, device=self._device)
            mask = hidden.triu(earlier + 1)
            for feed in spans:
                end = feed.offset + feed.length
                mask[feed.offset : end, : earlier + end] = 0
            if window:
                mask += hidden.tril_(earlier - window)
        return _Run(slice(row, row + count), self._upload(slots), mask)

    def _singles(self, contexts: dict[int, Indices], batch_rows: int) -> _Singles:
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

    def _upload(self, indices: Indices) -> Tensor:
        return torch.from_numpy(indices).to(self._device)
