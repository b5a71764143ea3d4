"""A step's recurrent mixers over the requests' states, through the Triton kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.tables import StateTables
from foveal_engine.kernels.cuda.tiles import side, tiles_for
from foveal_engine.kernels.kv_cache import KVCache

_TOKENS, _CHANNELS = 8, 128  # of a convolution's tile
# The columns of a head's state in one program. They fit one warp, whose sums need no barrier. A long chunk
# takes fewer, since its tokens run one after another and each is then quicker.
_COLUMNS, _FEW_COLUMNS = 16, 4
_LONG_CHUNK = 4


class TritonStates:
    """A `StateBackend` in which each mixer is one launch for all the step's chunks."""

    def __init__(self, cache: KVCache, tables: StateTables, on_layer: Callable[[], None]) -> None:
        from foveal_engine.kernels.cuda.programs import states

        self._programs, self._cache, self._tables, self._on_layer = states, cache, tables, on_layer

    def convolve(self, state: int, x: Tensor, weight: Tensor, bias: Tensor, with_silu: bool) -> None:
        (taps, channels), tables, slots = weight.shape, self._tables, self._slots(state)
        inputs = x.clone(memory_format=torch.contiguous_format)  # other programs overwrite a token's past
        self._programs.convolve[tiles_for(len(x), _TOKENS), tiles_for(channels, _CHANNELS)](
            *(inputs, x, weight, bias, slots, tables.places, tables.sources, tables.targets),
            *(len(x), x.stride(0), slots.stride(0)),
            TAPS=taps,
            CHANNELS=channels,
            WITH_SILU=with_silu,
            ROWS=_TOKENS,
            COLUMNS=_CHANNELS,
        )

    def delta_rule(
        self, state: int, query: Tensor, key: Tensor, value: Tensor, strength: Tensor, log_decay: Tensor
    ) -> Tensor:
        (_, key_heads, key_size), (_, heads, size) = key.shape, value.shape
        tables, slots, out = self._tables, self._slots(state), value.new_empty(value.shape)
        chunks = len(tables.firsts) - 1
        columns = _FEW_COLUMNS if len(value) > _LONG_CHUNK * chunks else _COLUMNS
        self._programs.delta_rule[tiles_for(size, columns), heads, chunks](
            *(part.contiguous() for part in (query, key, value, strength, log_decay)),
            *(out, slots, tables.firsts, tables.sources, tables.targets, slots.stride(0)),
            KEY_HEADS=key_heads,
            KEY_SIZE=key_size,
            HEADS=heads,
            SIZE=size,
            ROWS=side(key_size),
            COLUMNS=columns,
            num_warps=max(side(key_size) // 128, 1),
        )
        return out

    def _slots(self, state: int) -> Tensor:
        self._on_layer()
        return self._cache.state(state)
