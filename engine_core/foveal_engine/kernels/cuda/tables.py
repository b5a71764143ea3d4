"""Lay out a step's chunks as one array of integers, so that one upload tells the kernels their work.

A tile is a few consecutive tokens of one chunk, as four numbers: its first row in the batch, its first
position, the position after its last, and the index in `blocks` of its request's block 0. A step whose chunks
are all single tokens has tiles of one token.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from foveal_engine.kernels.kv_cache import KVShape
from foveal_engine.kernels.states import segments_of
from foveal_engine.kernels.tables import append_blocks, rotary_positions, visible_ends
from foveal_engine.scheduler.batch import NO_STATE, Chunk
from foveal_engine.scheduler.cache.groups import SlidingWindow
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS

_TILE = 4


@dataclass(frozen=True)
class GroupTables:
    """What differs between groups of layers."""

    slots: Tensor  # [tokens]; where each token's key and value go
    tiles: Tensor  # [tiles, 4]
    used: Tensor  # [1]; how many of the tiles hold work
    tile_tokens: int  # the most that a tile has


@dataclass(frozen=True)
class StateTables:
    """Where the recurrent states are read and written. For a model without any, these are empty."""

    firsts: Tensor  # [chunks + 1]; each chunk's first row, and after those the count of rows
    places: Tensor  # [tokens]; each token's index in its chunk
    sources: Tensor  # [tokens]; the slot with the state before its chunk
    targets: Tensor  # [tokens]; the slot for the state after it, or `NO_STATE`


@dataclass(frozen=True)
class Tables:
    """Views of the array, on the device."""

    positions: Tensor  # [tokens]
    ends: Tensor  # [tokens]; the position after the last that each one sees
    states: StateTables
    groups: list[GroupTables]
    blocks: Tensor
    is_full: bool  # every tile holds work


@dataclass(frozen=True)
class TableSizes:
    """Only the last table's length depends on the contexts, so steps of equal sizes can share a buffer."""

    lengths: Sequence[int]  # of the other tables
    tile_tokens: Sequence[int]
    is_full: bool

    def total(self, blocks: int) -> int:
        return sum(self.lengths) + blocks

    def view(self, numbers: Tensor) -> Tables:
        positions, ends, *rest, blocks = numbers.split([*self.lengths, len(numbers) - self.total(0)])
        groups = [
            GroupTables(slots, tiles.view(-1, _TILE), used, tokens)
            for slots, tiles, used, tokens in zip(
                rest[4::3], rest[5::3], rest[6::3], self.tile_tokens, strict=True
            )
        ]
        return Tables(positions, ends, StateTables(*rest[:4]), groups, blocks, self.is_full)


def lay_out(
    chunks: Sequence[Chunk],
    shape: KVShape,
    tile_tokens: Sequence[int],
    both_ways: bool = False,
    room: int | None = None,
) -> tuple[TableSizes, Tensor]:
    """Build the array in main memory. `tile_tokens` has a count for each group of layers.

    With `room`, the tables have the same sizes for any step of as many tokens, in up to so many chunks.
    """
    positions, blocks = rotary_positions(chunks), array("q")
    if room is None and len(positions) == len(chunks):
        tile_tokens = [1] * len(tile_tokens)
    tables = [positions, visible_ends(chunks, both_ways)]
    tables += _state_tables(chunks, room or len(chunks)) if shape.states else [[]] * 4
    for number, (group, tokens) in enumerate(zip(shape.groups, tile_tokens, strict=True)):
        slots: list[int] = []
        tiles: list[int] = []
        window = group.window if isinstance(group, SlidingWindow) else None
        for chunk in chunks:
            start, end, row, table = chunk.start, chunk.end, len(slots), chunk.tables[number]
            origin = append_blocks(blocks, table, chunk, window)
            for first in range(start, end, tokens):
                tiles += row + first - start, first, min(first + tokens, end), origin
            slots += [table[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in range(start, end)]
        used = len(tiles) // _TILE
        spare = room + len(slots) // tokens - used if room else 0
        tables += slots, tiles + [0] * (_TILE * spare), [used]
    numbers = array("q")
    for integers in tables:
        numbers.fromlist(integers)
    sizes = TableSizes([len(integers) for integers in tables], tile_tokens, room is None)
    return sizes, torch.frombuffer(numbers + blocks, dtype=torch.int64)


def _state_tables(chunks: Sequence[Chunk], room: int) -> list[list[int]]:
    firsts = list(accumulate((len(chunk.tokens) for chunk in chunks), initial=0))
    firsts += firsts[-1:] * (room - len(chunks))
    places = [place for chunk in chunks for place in range(len(chunk.tokens))]
    sources = [chunk.state for chunk in chunks for _ in chunk.tokens]
    targets = [NO_STATE] * len(places)
    for segments in segments_of(chunks):
        for segment in segments:
            targets[segment.row + segment.length - 1] = segment.target
    return [firsts, places, sources, targets]
