"""A step's recurrent mixers over the requests' states, in torch operators that run on any device.

A chunk reads one slot and writes others, so a pass that failed can be run again.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu

from foveal_engine.kernels.kv_cache import KVCache
from foveal_engine.kernels.tables import Integers
from foveal_engine.scheduler.batch import NO_STATE, Chunk

_RUN = 64  # tokens whose effects on one another are solved for together


class StateBackend(Protocol):
    """One step's recurrent mixers. `state` is an index into `KVShape.states`."""

    def convolve(self, state: int, x: Tensor, weight: Tensor, bias: Tensor, with_silu: bool) -> None:
        """Convolve each channel of `[tokens, channels]` with its past, in place.

        `weight` is float32 `[taps, channels]`. The state is the last inputs, `[taps - 1, channels]`.
        """

    def delta_rule(
        self, state: int, query: Tensor, key: Tensor, value: Tensor, strength: Tensor, log_decay: Tensor
    ) -> Tensor:
        """Decay each head's state, move what it holds for the key towards the value, and read the query.

        All are float32: queries and keys `[tokens, key heads, key size]`, values and the result
        `[tokens, heads, size]`, and the gates `[tokens, heads]`. The state is `[heads, key size, size]`.
        """


class Segment(NamedTuple):
    """Consecutive rows of one request, and the slots of its state before and after them."""

    row: int
    length: int
    source: int
    target: int


def segments_of(chunks: Sequence[Chunk]) -> list[list[Segment]]:
    """Cut each chunk where it saves its state."""
    cut, row = [], 0
    for chunk in chunks:
        if not chunk.saves or chunk.saves[-1][0] != len(chunk.tokens):
            raise ValueError("a chunk must save the state after its last token")
        before = [(0, chunk.state), *chunk.saves]
        pairs = zip(before, chunk.saves, strict=False)
        cut.append([Segment(row + done, end - done, source, slot) for (done, source), (end, slot) in pairs])
        row += len(chunk.tokens)
    return cut


class StepStates:
    def __init__(self, cache: KVCache, chunks: Sequence[Chunk], on_layer: Callable[[], None]) -> None:
        self._cache, self._chunks, self._on_layer = cache, chunks, on_layer

    def convolve(self, state: int, x: Tensor, weight: Tensor, bias: Tensor, with_silu: bool) -> None:
        taps, channels = weight.shape
        for rows, before, after in self._segments(state, taps - 1, channels):
            inputs = torch.cat([before, x[rows].float()])
            after.copy_(inputs[len(inputs) - len(after) :])
            out = conv1d(inputs.T, weight.T[:, None], bias, groups=channels).T
            x[rows] = silu(out) if with_silu else out

    def delta_rule(
        self, state: int, query: Tensor, key: Tensor, value: Tensor, strength: Tensor, log_decay: Tensor
    ) -> Tensor:
        (_, heads, size), out = value.shape, torch.empty_like(value)
        query, key = (part.repeat_interleave(heads // key.shape[1], 1) for part in (query, key))
        inputs = [
            part.transpose(0, 1) for part in (query, key, value, strength[..., None], log_decay[..., None])
        ]
        for rows, memory, after in self._segments(state, heads, key.shape[2], size):
            for first in range(rows.start, rows.stop, _RUN):
                run = slice(first, min(first + _RUN, rows.stop))
                read, memory = _follow(memory, *(part[:, run] for part in inputs))
                out[run] = read.transpose(0, 1)
            after.copy_(memory)
        return out

    def address(self, rows: int, floats: int) -> int:
        """The address of the step's table, for a native layer whose states end at value `floats`."""
        self._on_layer()
        table, *_, tokens = self._native_tables
        if rows != tokens[0] or floats > self._cache.states.shape[1]:
            raise ValueError(f"a layer of {rows} rows and {floats} values of state does not fit the step")
        return table.buffer_info()[0]

    @cached_property
    def _cut(self) -> list[list[Segment]]:
        return segments_of(self._chunks)

    @cached_property
    def _native_tables(self) -> tuple[Integers, ...]:
        """The `step_states` of `cpu/recurrent.h`, what it points to, and the step's count of tokens."""
        slots, flat = self._cache.states, [segment for chunk in self._cut for segment in chunk]
        if not all(
            NO_STATE <= s.source < len(slots) and 0 <= s.target < len(slots) and s.length > 0 for s in flat
        ):
            raise IndexError("a state lies outside the cache")
        segments = array("q", [number for segment in flat for number in segment])
        firsts = array("q", accumulate(map(len, self._cut), initial=0))
        table = (
            segments.buffer_info()[0],
            firsts.buffer_info()[0],
            len(self._cut),
            slots.data_ptr(),
            slots.stride(0),
        )
        return array("q", table), segments, firsts, array("q", [flat[-1].row + flat[-1].length])

    def _segments(self, state: int, *shape: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each segment's rows, its state before them, and the place for its state after them."""
        self._on_layer()
        slots = self._cache.state(state).unflatten(1, shape)
        for chunk in self._cut:
            for row, length, source, target in chunk:
                before = slots.new_zeros(shape) if source == NO_STATE else slots[source]
                yield slice(row, row + length), before, slots[target]


def _follow(
    memory: Tensor, query: Tensor, key: Tensor, value: Tensor, strength: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the delta rule to a run of tokens, `[heads, tokens, size]`. Returns the reads and the new state.

    A token's change to the state is linear in the changes before it, so one triangular system gives all.
    """
    elapsed = log_decay.double().cumsum(1)  # differences of these sums would lose digits in float32
    kept = elapsed.exp().float()  # of the first state, at each token
    between = (elapsed - elapsed.mT).tril_().exp_().tril_().float()  # of a token's change, at a later token
    overlaps = (key @ key.mT).mul_(between).mul_(strength)
    wanted = (value - kept * (key @ memory)).mul_(strength)
    changes = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    read = kept * (query @ memory) + (query @ key.mT).mul_(between) @ changes
    return read, kept[:, -1:] * memory + (key * between[:, -1, :, None]).mT @ changes
