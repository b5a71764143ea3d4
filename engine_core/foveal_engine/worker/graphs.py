"""Replay decode steps as CUDA graphs: one launch, where Python would make several for each layer.

A graph reads and writes fixed addresses. A step therefore copies its tokens and tables into buffers that
never move, and is padded to the next size that has a graph.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.attention import TritonAttention, TritonKernels
from foveal_engine.kernels.cuda.copies import upload_into
from foveal_engine.kernels.cuda.tables import TableSizes, lay_out
from foveal_engine.kernels.device import check_device
from foveal_engine.kernels.kv_cache import KVCache
from foveal_engine.models.base import Decoder, Extras
from foveal_engine.scheduler.batch import Chunk

logger = logging.getLogger(__name__)

Pass = Callable[[], Tensor]

_SIZES = (1, 2, 4, 8, *range(16, 257, 16))


class DecodeGraphs:
    """The cache's last block and its last state slot belong to no request: the padding rows write there."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: TritonKernels,
        cache: KVCache,
        most_rows: int,
        row_blocks: int,
    ) -> None:
        """`row_blocks` is the most blocks that one request can hold."""
        self._decoder, self._kernels, self._cache = decoder, kernels, cache
        tables = [[cache.blocks - 1]] * len(cache.shape.groups)
        self._padding = Chunk("", 0, [0], tables, saves=[(1, len(cache.states) - 1)])
        self._device = cache.device
        sizes = _SIZES[: bisect_left(_SIZES, most_rows) + 1]
        rows = sizes[-1]
        self._tokens = torch.zeros(rows, dtype=torch.int64, device=self._device)
        self._numbers = self._tokens.new_zeros(self._sizes(rows).total(rows * row_blocks))
        self._replays = self._capture_all(sizes)

    def takes(self, chunks: Sequence[Chunk]) -> bool:
        return len(chunks) <= max(self._replays, default=0) and all(
            len(chunk.tokens) == 1 and chunk.draw and not chunk.feeds for chunk in chunks
        )

    def logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """Replay one step. The next call overwrites its logits."""
        size = _SIZES[bisect_left(_SIZES, len(chunks))]
        self._load(chunks, size)
        return self._replays[size]()[: len(chunks)]

    def _load(self, chunks: Sequence[Chunk], size: int) -> None:
        padded = [*chunks, *[self._padding] * (size - len(chunks))]
        upload_into(self._tokens, torch.tensor([chunk.tokens[0] for chunk in padded]))
        upload_into(self._numbers, self._lay_out(padded)[1])

    def _sizes(self, rows: int) -> TableSizes:
        return self._lay_out([self._padding] * rows)[0]

    def _lay_out(self, chunks: Sequence[Chunk]) -> tuple[TableSizes, Tensor]:
        return lay_out(chunks, self._cache.shape, [1] * len(self._cache.shape.groups))

    def _forward(self, size: int) -> Tensor:
        """The step's experts and states are Triton's too, so nothing here reads a value on the host."""
        tables = self._sizes(size).view(self._numbers)
        attention = TritonAttention(self._kernels, self._cache, tables, lambda: None)
        tokens = self._tokens[:size]
        hidden = self._decoder.forward(self._decoder.embed(tokens), attention, Extras(tokens=tokens))
        return self._decoder.logits(hidden).float()

    @torch.inference_mode()
    def _capture_all(self, sizes: Sequence[int]) -> dict[int, Pass]:
        replays = {}
        try:
            recorder = Recorder(self._device)
            for size in reversed(sizes):  # the smaller ones then fit in the memory of the first
                self._load([], size)
                replays[size] = recorder.capture(partial(self._forward, size))
        except Exception as error:
            check_device(self._device)
            logger.warning("decoding will be slower, without CUDA graphs: %r", error)
            return {}
        return replays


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
