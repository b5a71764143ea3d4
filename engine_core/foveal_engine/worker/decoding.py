"""One pass of the decoder over a batch's chunks, by the fastest way that works on the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal_engine.kernels.attention import AttentionBackend, PagedAttention
from foveal_engine.kernels.cuda.check import checked_kernels
from foveal_engine.kernels.cuda.copies import upload
from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.kv_cache import KVCache
from foveal_engine.kernels.tables import rotary_positions
from foveal_engine.layers.lora import RowAdapters
from foveal_engine.models.base import Extras, Model, Wanted
from foveal_engine.models.decoder import TunedDecoder
from foveal_engine.scheduler.batch import NO_STATE, Chunk
from foveal_engine.worker.graphs import Graphs
from foveal_engine.worker.options import RunnerOptions


class Outputs(NamedTuple):
    """What a pass leaves on the device. The next pass may overwrite it."""

    logits: Tensor | None  # float32, a row for each chunk that draws a token, and for each draft
    to_score: dict[str, Tensor]  # by request id, the decoder's rows at the positions that are to be scored
    hidden: Tensor | None = None  # all the decoder's rows, if they are asked for
    to_pool: Mapping[str, Tensor] = {}  # by request id, the rows of its chunk


class DecoderPass:
    """Runs the decoder, and owns the KV cache's memory.

    A step of up to `whole_chunks` chunks also returns all its hidden rows, which an MTP head reads.
    """

    def __init__(
        self,
        model: Model,
        placement: Placement,
        blocks: int,
        options: RunnerOptions,
        on_layer: Callable[[], None],
        state_slots: int = 0,
        whole_chunks: int = 0,
    ) -> None:
        self._decoder, self._device, self._on_layer = model.decoder, placement.device, on_layer
        self._both_ways, self._depth = model.both_ways, model.depth
        self._skips_rows, self._whole_chunks = isinstance(model.decoder, TunedDecoder), whole_chunks
        heads, shape, kernels = model.text.num_attention_heads, model.kv_shape, None
        if options.triton_attention:
            operators = model.decoder.operator_specs if isinstance(model.decoder, TunedDecoder) else ()
            kernels = checked_kernels(heads, shape, placement, model.both_ways, operators)
        self._attention = kernels.attention if kernels else PagedAttention
        padding = 1 if kernels and options.graph_rows else 0  # the graphs' idle rows write there
        self.cache = KVCache(shape, blocks + padding, placement, state_slots + padding)
        self._graphs: Graphs | None = None
        if kernels and options.graph_rows:
            self._graphs = Graphs(model, kernels, self.cache, options.graph_rows, options.graph_tokens)

    @torch.inference_mode()
    def run(
        self,
        chunks: Sequence[Chunk],
        tokens: Tensor | None = None,
        embeddings: Tensor | None = None,
        adapters: RowAdapters | None = None,
    ) -> Outputs:
        """`tokens`, on the device, replace those of the chunks. `embeddings` replace the tokens' lookup."""
        is_whole = len(chunks) <= self._whole_chunks
        graphs = None if adapters else self._graphs  # they were recorded with the base model
        for chunk in chunks:
            for source, target in chunk.copies:
                self.cache.copy_block(source, target)
        if tokens is None:
            tokens = self._indices([token for chunk in chunks for token in chunk.tokens])
        if graphs and graphs.decodes(chunks) and not is_whole:
            self._count_layers()
            return Outputs(graphs.logits(chunks, tokens), {})
        firsts = list(accumulate((len(chunk.tokens) for chunk in chunks), initial=0))
        placed = list(zip(chunks, map(slice, firsts, firsts[1:]), strict=True))
        hidden, extras = (
            self._inputs(placed, tokens) if embeddings is None else (embeddings, Extras(tokens=tokens))
        )
        last = [row for c, rows in placed if c.draw for row in range(rows.stop - 1 - c.drafts, rows.stop)]
        if graphs and graphs.prefills(chunks):
            self._count_layers()
            hidden = graphs.forward(hidden, chunks, extras)
        else:
            needs_all = is_whole or any(chunk.score or chunk.pool for chunk in chunks)
            if adapters:
                extras = replace(extras, adapters=adapters)
            if self._skips_rows and len(last) < len(hidden) and not needs_all:
                wanted = Wanted(self._indices(last), partial(self._attention_for_draws, chunks))
                extras = replace(extras, wanted=wanted)
            attention = self._attention(self.cache, chunks, self._on_layer, self._both_ways)
            hidden = self._decoder.forward(hidden, attention, extras)
        to_score = {
            chunk.request_id: hidden[rows][chunk.score.offset :][: len(chunk.score.tokens)]
            for chunk, rows in placed
            if chunk.score
        }
        whole = hidden if is_whole else None
        to_pool = {chunk.request_id: hidden[rows] for chunk, rows in placed if chunk.pool}
        if not last:
            return Outputs(None, to_score, whole, to_pool)
        logits = self._decoder.logits(hidden if len(last) == len(hidden) else hidden[self._indices(last)])
        return Outputs(logits if logits.dtype is torch.float32 else logits.float(), to_score, whole, to_pool)

    def _attention_for_draws(self, chunks: Sequence[Chunk]) -> AttentionBackend:
        """Attention for only the rows that draw a token, in the last layers, which only read the cache."""
        ends = [
            chunk
            if chunk.drafts
            else replace(
                chunk, start=chunk.end - 1, tokens=chunk.tokens[-1:], feeds=(), saves=[(1, NO_STATE)]
            )
            for chunk in chunks
            if chunk.draw
        ]
        return self._attention(self.cache, ends, self._on_layer)

    def _count_layers(self) -> None:
        """Count a whole pass as progress, since a graph runs no Python between its layers."""
        for _ in range(self.cache.shape.layers):
            self._on_layer()

    def _inputs(self, placed: Sequence[tuple[Chunk, slice]], tokens: Tensor) -> tuple[Tensor, Extras]:
        """Embed the chunks' tokens, and replace the placeholders by their media's rows."""
        chunks = [chunk for chunk, _ in placed]
        hidden = self._decoder.embed(tokens)
        has_feeds = any(chunk.feeds for chunk in chunks)
        deep = [torch.zeros_like(hidden) for _ in range(self._depth * has_feeds)]
        media = torch.zeros(len(hidden), dtype=torch.bool) if has_feeds and hidden.is_cpu else None
        has_axes = any(chunk.axes is not None for chunk in chunks)
        axes = torch.tensor(rotary_positions(chunks)).repeat(3, 1) if has_axes else None
        for chunk, rows in placed:
            for feed in chunk.feeds:
                start, values = rows.start + feed.offset, feed.entry.value[feed.row : feed.row + feed.length]
                for into, part in zip((hidden, *deep), values.chunk(1 + len(deep), 1), strict=True):
                    into[start : start + feed.length] = part
                if media is not None:
                    media[start : start + feed.length] = True
            if axes is not None and chunk.axes is not None:
                axes[:, rows] = torch.from_numpy(chunk.axes)
        contexts = [(rows, chunk.context.value) for chunk, rows in placed if chunk.context]
        axes = None if axes is None else upload(axes, self._device)
        return hidden, Extras(axes, deep, contexts, tokens, media)

    def _indices(self, numbers: list[int]) -> Tensor:
        return upload(torch.from_numpy(np.array(numbers, np.int64)), self._device)
