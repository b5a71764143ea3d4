"""One pass of the decoder over a batch's chunks, by the fastest way that works on the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from foveal_engine.batch import Chunk
from foveal_engine.cache.blocks import blocks_for
from foveal_engine.graphs import DecodeGraphs
from foveal_engine.kernels.attention import Attention, PagedAttention
from foveal_engine.kernels.cuda.check import checked_kernels
from foveal_engine.kernels.cuda.transfer import upload
from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import Model
from foveal_engine.techniques import Techniques


class DecoderPass:
    """Owns the KV cache."""

    def __init__(
        self,
        model: Model,
        placement: Placement,
        blocks: int,
        techniques: Techniques,
        on_layer: Callable[[], None],
    ) -> None:
        self._decoder, self._device, self._on_layer = model.decoder, placement.device, on_layer
        self._attention: Callable[[Sequence[Tensor], Sequence[Chunk], Callable[[], None]], Attention]
        self._graphs: DecodeGraphs | None = None
        heads, shape = model.text.num_attention_heads, model.kv_shape
        kernels = checked_kernels(heads, shape, placement) if techniques.triton_attention else None
        self._attention = kernels.attention if kernels else PagedAttention
        if kernels and techniques.graph_rows:
            self._cache = shape.allocate(blocks + 1, placement)  # one block for the graphs' padding
            row_blocks = min(blocks, blocks_for(model.context))
            self._graphs = DecodeGraphs(
                model.decoder, kernels, self._cache, techniques.graph_rows, row_blocks
            )
        else:
            self._cache = shape.allocate(blocks, placement)

    @torch.inference_mode()
    def logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """One float32 row for each chunk that draws. The next call may overwrite them."""
        if self._graphs and self._graphs.takes(chunks):
            for _ in self._cache:  # a replay runs no Python between its layers
                self._on_layer()
            return self._graphs.logits(chunks)
        hidden = self._decoder.embed(self._indices([token for chunk in chunks for token in chunk.tokens]))
        wanted, first = [], 0
        for chunk in chunks:
            for feed in chunk.feeds:
                start = first + feed.offset
                hidden[start : start + feed.length] = feed.entry.value[feed.row : feed.row + feed.length]
            first += len(chunk.tokens)
            if chunk.draw:
                wanted.append(first - 1)
        attention = self._attention(self._cache, chunks, self._on_layer)
        logits = self._decoder.forward(hidden, attention, self._indices(wanted))
        return logits if logits.dtype is torch.float32 else logits.float()

    def _indices(self, numbers: list[int]) -> Tensor:
        return upload(torch.from_numpy(np.array(numbers, np.int64)), self._device)
