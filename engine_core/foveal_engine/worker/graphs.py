"""Replay steps as CUDA graphs: one launch, where Python would make several for each layer.

A graph reads and writes fixed addresses. A step therefore copies its inputs and tables into buffers that
never move, and is padded to the next size that has a graph.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.attention import TritonAttention, TritonKernels
from foveal_engine.kernels.cuda.copies import upload_into
from foveal_engine.kernels.cuda.tables import Tables, TableSizes, lay_out
from foveal_engine.kernels.device import check_device
from foveal_engine.kernels.kv_cache import KVCache
from foveal_engine.models.base import Extras, Model
from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.cache.pool import blocks_for

logger = logging.getLogger(__name__)

Pass = Callable[[], Tensor]

_DECODE_SIZES = (1, 2, 4, 8, *range(16, 257, 16))
_PREFILL_SIZES = (16, 32, 64, 128, 192, 256, 384, 512)
_MOST_CHUNKS = 64  # in a prefill's graph, whose kernels are launched for so many


class Graphs:
    """A decode step's graph goes from tokens to logits. A short prefill's graph runs only the layers.

    The cache's last block and its last state slot belong to no request: the padding rows write there.
    """

    def __init__(
        self, model: Model, kernels: TritonKernels, cache: KVCache, most_rows: int, most_tokens: int
    ) -> None:
        self._decoder, self._both_ways = model.decoder, model.both_ways
        self._kernels, self._cache, self._tile_tokens = kernels, cache, kernels.tile_tokens(cache.shape)
        self._most_chunks = min(most_rows, _MOST_CHUNKS)
        decodes = _DECODE_SIZES[: bisect_left(_DECODE_SIZES, most_rows) + 1]
        prefills = [size for size in _PREFILL_SIZES if size <= most_tokens]
        rows, longest = decodes[-1], max(prefills, default=1)
        # Each chunk may read a whole context, since requests share blocks.
        row_blocks = sum(group.most_blocks(model.context, longest) for group in cache.shape.groups)
        sizes = self._decode_tables([], rows)[0], self._prefill_tables([], longest)[0]
        numbers = max(size.total((rows + 1) * row_blocks + longest) for size in sizes)
        self._numbers = torch.zeros(numbers, dtype=torch.int64, device=cache.device)
        self._tokens = self._numbers.new_zeros(max(rows, longest))
        self._axes = self._numbers.new_zeros(3, longest)
        shape = 1 + model.depth, longest, model.text.hidden_size
        self._rows = self._decoder.embed(self._tokens[:1]).new_zeros(shape)  # embeddings, then `Extras.deep`
        self._decodes: dict[int, Pass] = {}
        self._prefills: dict[int, Pass] = {}
        try:
            self._decodes, self._prefills = self._capture_all(decodes, prefills)
        except Exception as error:
            check_device(cache.device)
            logger.warning("serving will be slower, without CUDA graphs: %r", error)

    def decodes(self, chunks: Sequence[Chunk]) -> bool:
        return len(chunks) <= max(self._decodes, default=0) and all(
            len(chunk.tokens) == 1 and chunk.draw and not chunk.feeds for chunk in chunks
        )

    def prefills(self, chunks: Sequence[Chunk]) -> bool:
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        return len(chunks) <= self._most_chunks and tokens <= max(self._prefills, default=0)

    def logits(self, chunks: Sequence[Chunk], tokens: Tensor) -> Tensor:
        """Replay a step that `decodes`. The next replay overwrites its logits."""
        size = _DECODE_SIZES[bisect_left(_DECODE_SIZES, len(chunks))]
        self._tokens[: len(chunks)] = tokens
        upload_into(self._numbers, self._decode_tables(chunks, size)[1])
        return self._decodes[size]()[: len(chunks)]

    def forward(self, hidden: Tensor, chunks: Sequence[Chunk], extras: Extras) -> Tensor:
        """Replay the layers for a step that `prefills`. The next replay overwrites the result."""
        assert extras.tokens is not None, "the runner passes them"
        count, size = len(hidden), _PREFILL_SIZES[bisect_left(_PREFILL_SIZES, len(hidden))]
        tables = self._load(*self._prefill_tables(chunks, size))
        self._tokens[:count] = extras.tokens
        self._axes[:, :count] = tables.positions[:count] if extras.axes is None else extras.axes
        for buffer, rows in zip_longest(self._rows, (hidden, *extras.deep)):
            buffer[:count] = 0 if rows is None else rows
        return self._prefills[size]()[:count]

    def _decode_tables(self, chunks: Sequence[Chunk], size: int) -> tuple[TableSizes, Tensor]:
        padding = [self._padding(1)] * (size - len(chunks)) if size > len(chunks) else []
        return lay_out([*chunks, *padding], self._cache.shape, self._tile_tokens)

    def _prefill_tables(self, chunks: Sequence[Chunk], size: int) -> tuple[TableSizes, Tensor]:
        spare = size - sum(len(chunk.tokens) for chunk in chunks)
        padded, room = [*chunks, self._padding(spare)] if spare else chunks, min(self._most_chunks + 1, size)
        return lay_out(padded, self._cache.shape, self._tile_tokens, self._both_ways, room)

    def _padding(self, tokens: int) -> Chunk:
        cache = self._cache
        tables = [[cache.blocks - 1] * blocks_for(tokens)] * len(cache.shape.groups)
        return Chunk("", 0, [0] * tokens, tables, saves=[(tokens, len(cache.states) - 1)])

    def _load(self, sizes: TableSizes, numbers: Tensor) -> Tables:
        upload_into(self._numbers, numbers)
        return sizes.view(self._numbers)

    def _attention(self, tables: Tables) -> TritonAttention:
        """The step's experts and states are Triton's too, so no layer reads a value on the host."""
        return TritonAttention(self._kernels, self._cache, tables, lambda: None)

    def _decode(self, tables: Tables) -> Tensor:
        tokens = self._tokens[: len(tables.positions)]
        hidden = self._decoder.embed(tokens)
        hidden = self._decoder.forward(hidden, self._attention(tables), Extras(tokens=tokens))
        return self._decoder.logits(hidden).float()

    def _prefill(self, tables: Tables) -> Tensor:
        size = len(tables.positions)
        hidden, *deep = self._rows[:, :size]
        extras = Extras(self._axes[:, :size], deep, tokens=self._tokens[:size])
        return self._decoder.forward(hidden.clone(), self._attention(tables), extras)

    @torch.inference_mode()
    def _capture_all(
        self, decodes: Sequence[int], prefills: Sequence[int]
    ) -> tuple[dict[int, Pass], dict[int, Pass]]:
        """The largest come first, and the others then fit in their memory."""
        capture = Recorder(self._cache.device).capture
        decode_graphs = {
            size: capture(partial(self._decode, self._load(*self._decode_tables([], size))))
            for size in reversed(decodes)
        }
        prefill_graphs = {
            size: capture(partial(self._prefill, self._load(*self._prefill_tables([], size))))
            for size in reversed(prefills)
        }
        return decode_graphs, prefill_graphs


class Recorder:
    """Captures graphs. They share their memory, so one's output lasts only until another is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, run: Pass) -> Pass:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            run()  # compiling, and cuBLAS's first call on a stream, cannot be captured
            with torch.cuda.graph(graph, self._pool, self._stream):
                out = run()

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay
