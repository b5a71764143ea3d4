"""A step's attention over the paged KV cache, through the Triton kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.copies import upload
from foveal_engine.kernels.cuda.tables import Tables, lay_out
from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.kv_cache import KVCache, KVShape
from foveal_engine.kernels.states import StateBackend
from foveal_engine.kernels.tables import NO_WINDOW
from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS

_LEAST_SIDE = 16  # of a matrix product in Triton
_RUN_ROWS = 64
_MOST_SPLITS = 64
_PROGRAMS_PER_PROCESSOR = 2


class TritonKernels:
    """The kernels at one model's shapes. Each is compiled when it is first launched."""

    def __init__(self, heads: int, shape: KVShape, placement: Placement) -> None:
        from foveal_engine.kernels.cuda import programs

        self._programs = programs
        if shape.states or len({(spec.heads, spec.head_size, spec.causal) for spec in shape.attention}) > 1:
            raise ValueError("the kernels take only layers with like heads")
        self._heads, self._shape = heads, shape.attention[0]
        self._group = heads // self._shape.heads
        self._width = _side(self._shape.head_size)
        # float32 is multiplied without tensor cores, and a tall tile of it would not fit the registers.
        self._run_rows = max(_side(self._group), _RUN_ROWS if placement.dtype.itemsize == 2 else _LEAST_SIDE)
        self._tile_tokens = self._run_rows // self._group
        # The keys and values of two rounds are in shared memory at once.
        self._keys = 64 if self._width * placement.dtype.itemsize <= 256 else 32
        self._wanted_programs = _PROGRAMS_PER_PROCESSOR * _processors(placement.device)

    def attention(
        self,
        cache: KVCache,
        chunks: Sequence[Chunk],
        on_layer: Callable[[], None] = lambda: None,
        both_ways: bool = False,
    ) -> "TritonAttention":
        """Takes the place of `PagedAttention`."""
        sizes, numbers = lay_out(chunks, cache.shape.groups, self._tile_tokens, both_ways)
        return TritonAttention(self, cache, sizes.view(upload(numbers, cache.device)), on_layer)

    def attend(
        self, query: Tensor, cache: Tensor, tables: Tables, group: int, window: int | None, scale: float
    ) -> Tensor:
        """No launch depends on the length of a context, so a captured graph serves every length."""
        query = query if query.stride(2) == 1 else query.contiguous()
        out, work = query.new_empty(query.shape), tables.groups[group]

        def launch(tiles: Tensor, into: Tensor, splits: int, rows: int) -> None:
            self._programs.attend[len(tiles), self._shape.heads, splits](
                *(query, cache, into, tiles, tables.blocks, tables.ends, window or NO_WINDOW),
                *(query.stride(0), query.stride(1), scale),
                KV_HEADS=self._shape.heads,
                GROUP=self._group,
                HEAD_SIZE=self._shape.head_size,
                BLOCK_TOKENS=BLOCK_TOKENS,
                WIDTH=self._width,
                ROWS=rows,
                KEYS=self._keys,
                SPLIT=into is not out,
                num_stages=2,
                num_warps=8 if self._width * rows > 8192 else 4,  # the sums must fit the registers
            )

        if len(work.runs):
            launch(work.runs, out, 1, self._run_rows)
        if singles := len(work.singles):
            # Few streams would leave most of the GPU idle, so their contexts are split among programs.
            splits = min(max(self._wanted_programs // (singles * self._shape.heads), 1), _MOST_SPLITS)
            size = self._shape.head_size
            parts = query.new_empty((singles, self._heads, splits, size + 1), dtype=torch.float32)
            launch(work.singles, parts, splits, _side(self._group))
            self._programs.merge[singles, self._heads](
                parts,
                out,
                work.singles,
                splits,
                HEAD_SIZE=size,
                WIDTH=self._width,
                MOST_SPLITS=_MOST_SPLITS,
            )
        return out.flatten(1)


class TritonAttention:
    """One step's attention."""

    def __init__(
        self, kernels: TritonKernels, cache: KVCache, tables: Tables, on_layer: Callable[[], None]
    ) -> None:
        self.positions = tables.positions
        self._kernels = kernels
        self._cache = cache
        self._tables = tables
        self._on_layer = on_layer

    @property
    def states(self) -> StateBackend:
        raise ValueError("the kernels take only layers with like heads")

    def __call__(self, layer: int, query: Tensor, keys_and_values: Tensor | None, scale: float) -> Tensor:
        self._on_layer()
        cache, (group, window, _) = self._cache[layer], self._cache.kinds[layer]
        if keys_and_values is not None:
            cache.index_copy_(0, self._tables.groups[group].slots, keys_and_values)
        return self._kernels.attend(query, cache, self._tables, group, window, scale)


def _side(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _LEAST_SIDE)


def _processors(device: torch.device) -> int:
    """Triton's interpreter runs on the CPU, one program after another. It gets enough to split at all."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 4
