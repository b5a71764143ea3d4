"""One pass of the decoder over a batch's chunks, by the fastest way that works on the device."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from foveal_engine.kernels.attention import Attention, PagedAttention
from foveal_engine.kernels.cuda.check import checked_kernels
from foveal_engine.kernels.cuda.copies import upload
from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import Extras, Model
from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.cache.pool import blocks_for
from foveal_engine.worker.graphs import DecodeGraphs
from foveal_engine.worker.options import RunnerOptions


class DecoderPass:
    """Owns the KV cache."""

    def __init__(
        self,
        model: Model,
        placement: Placement,
        blocks: int,
        options: RunnerOptions,
        on_layer: Callable[[], None],
    ) -> None:
        self._decoder, self._device, self._on_layer = model.decoder, placement.device, on_layer
        self._attention: Callable[[Sequence[Tensor], Sequence[Chunk], Callable[[], None]], Attention]
        self._graphs: DecodeGraphs | None = None
        heads, shape = model.text.num_attention_heads, model.kv_shape
        kernels = checked_kernels(heads, shape, placement) if options.triton_attention else None
        self._attention = kernels.attention if kernels else partial(PagedAttention, masking=model.masking)
        self._depth = model.tower.depth if model.tower else 0
        padding = 1 if kernels and options.graph_rows else 0  # the graphs' idle rows write there
        self.kv = shape.allocate_whole(blocks + padding, placement)
        self._cache = list(self.kv)
        if kernels and options.graph_rows:
            row_blocks = min(blocks, blocks_for(model.context))
            self._graphs = DecodeGraphs(model.decoder, kernels, self._cache, options.graph_rows, row_blocks)

    @torch.inference_mode()
    def logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """One float32 row for each chunk that draws. The next call may overwrite them."""
        if self._graphs and self._graphs.takes(chunks):
            for _ in self._cache:  # a replay runs no Python between its layers
                self._on_layer()
            return self._graphs.logits(chunks)
        hidden = self._decoder.embed(self._indices([token for chunk in chunks for token in chunk.tokens]))
        deep = [torch.zeros_like(hidden) for _ in range(self._depth * any(chunk.feeds for chunk in chunks))]
        attention = self._attention(self._cache, chunks, self._on_layer)
        axes = attention.positions.repeat(3, 1) if any(chunk.axes is not None for chunk in chunks) else None
        wanted, contexts, first = [], [], 0
        for chunk in chunks:
            for feed in chunk.feeds:
                start, rows = first + feed.offset, feed.entry.value[feed.row : feed.row + feed.length]
                for into, part in zip((hidden, *deep), rows.chunk(1 + len(deep), 1), strict=True):
                    into[start : start + feed.length] = part
            if axes is not None and chunk.axes is not None:
                axes[:, first : first + len(chunk.tokens)] = upload(
                    torch.from_numpy(chunk.axes), self._device
                )
            if chunk.context:
                contexts.append((slice(first, first + len(chunk.tokens)), chunk.context.value))
            first += len(chunk.tokens)
            if chunk.draw:
                wanted.append(first - 1)
        logits = self._decoder.forward(hidden, attention, self._indices(wanted), Extras(axes, deep, contexts))
        return logits if logits.dtype is torch.float32 else logits.float()

    def _indices(self, numbers: list[int]) -> Tensor:
        return upload(torch.from_numpy(np.array(numbers, np.int64)), self._device)
