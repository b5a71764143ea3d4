"""A step's attention over the paged KV cache, through the Triton kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foveal_engine.kernels.cuda import experts
from foveal_engine.kernels.cuda.copies import upload
from foveal_engine.kernels.cuda.states import TritonStates
from foveal_engine.kernels.cuda.tables import Tables, lay_out
from foveal_engine.kernels.cuda.tiles import LEAST_SIDE, side, tiles_for
from foveal_engine.kernels.device import Placement
from foveal_engine.kernels.kv_cache import KVCache, KVShape, KVSpec, LayerKind
from foveal_engine.kernels.specs import Mix
from foveal_engine.kernels.tables import NO_WINDOW
from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS

_MOST_ROWS, _MOST_SUMS = 64, 64 * 256  # of a tile, whose sums must fit the registers
_MOST_KEYS, _KEY_BYTES = 64, 16 * 1024  # of a round, whose keys and values must fit shared memory
_MOST_SPLITS = 32
_MERGED_COLUMNS = 128
_PROGRAMS_PER_PROCESSOR = 2


class TritonKernels:
    """The kernels for a model with so many query heads. Each is compiled when it is first launched."""

    def __init__(self, heads: int, placement: Placement) -> None:
        from foveal_engine.kernels.cuda.programs import attention

        self._programs, self._heads, self._itemsize = attention, heads, placement.dtype.itemsize
        self._wanted_programs = _PROGRAMS_PER_PROCESSOR * _processors(placement.device)

    def attention(
        self,
        cache: KVCache,
        chunks: Sequence[Chunk],
        on_layer: Callable[[], None] = lambda: None,
        both_ways: bool = False,
    ) -> "TritonAttention":
        """Takes the place of `PagedAttention`."""
        sizes, numbers = lay_out(chunks, cache.shape, self.tile_tokens(cache.shape), both_ways)
        return TritonAttention(self, cache, sizes.view(upload(numbers, cache.device)), on_layer)

    def tile_tokens(self, shape: KVShape) -> list[int]:
        """For each group of layers, the most tokens that a tile can have in all of them."""
        return [min(self._tile_tokens(shape.attention[n]) for n in group.layers) for group in shape.groups]

    def attend(self, query: Tensor, cache: Tensor, tables: Tables, kind: LayerKind, scale: float) -> Tensor:
        """No launch depends on the length of a context, so a captured graph serves every length."""
        query = query if query.stride(2) == 1 else query.contiguous()
        out, work = query.new_empty(query.shape), tables.groups[kind.group]
        (_, heads, size), kv_heads = query.shape, cache.shape[1] // 2
        group, width, tiles = heads // kv_heads, side(size), len(work.tiles)
        rows = side(work.tile_tokens * group)
        # Few tiles would leave most of the GPU idle, so their contexts are split among programs.
        wanted = max(self._wanted_programs // kv_heads, 1)
        may_split = wanted >= 2 * (tiles if tables.is_full else 1)
        parts = query.new_empty((may_split * wanted * work.tile_tokens, heads, size + 1), dtype=torch.float32)
        self._programs.attend[kv_heads, max(tiles, wanted)](
            *(query, cache, out, parts, work.tiles, work.used, tables.blocks, tables.ends),
            *(wanted, kind.window or NO_WINDOW, int(kind.causal)),
            *(query.stride(0), query.stride(1), cache.stride(0), scale),
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_SIZE=size,
            BLOCK_TOKENS=BLOCK_TOKENS,
            WIDTH=width,
            ROWS=rows,
            KEYS=max(min(_KEY_BYTES // (width * self._itemsize), _MOST_KEYS), LEAST_SIDE),
            MOST_SPLITS=_MOST_SPLITS,
            num_stages=2,
            num_warps=8 if width * rows > _MOST_SUMS // 2 else 4,
        )
        if may_split:
            columns = min(width, _MERGED_COLUMNS)
            self._programs.merge[min(len(out), len(parts) // 2), heads, tiles_for(size, columns)](
                parts, out, work.used, wanted, HEAD_SIZE=size, COLUMNS=columns, MOST_SPLITS=_MOST_SPLITS
            )
        return out.flatten(1)

    def _tile_tokens(self, spec: KVSpec) -> int:
        # float32 is multiplied without tensor cores, and a tall tile of it would not fit the registers.
        rows = min(_MOST_SUMS // side(spec.head_size), _MOST_ROWS) if self._itemsize == 2 else LEAST_SIDE
        return max(rows // (self._heads // spec.heads), 1)


class TritonAttention:
    """One step's attention, recurrent mixers and experts. None of them waits for the device."""

    def __init__(
        self, kernels: TritonKernels, cache: KVCache, tables: Tables, on_layer: Callable[[], None]
    ) -> None:
        self.positions = tables.positions
        self.states = TritonStates(cache, tables.states, on_layer)
        self.mix: Mix = experts.mix
        self._kernels = kernels
        self._cache = cache
        self._tables = tables
        self._on_layer = on_layer

    def __call__(self, layer: int, query: Tensor, keys_and_values: Tensor | None, scale: float) -> Tensor:
        self._on_layer()
        cache, kind = self._cache[layer], self._cache.kinds[layer]
        if keys_and_values is not None:
            cache.index_copy_(0, self._tables.groups[kind.group].slots, keys_and_values)
        return self._kernels.attend(query, cache, self._tables, kind, scale)


def _processors(device: torch.device) -> int:
    """Triton's interpreter runs on the CPU, one program after another. It gets enough to split at all."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 4
