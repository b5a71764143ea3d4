"""Lay out a step's chunks as one array of integers, so that one upload tells the kernels their work.

A tile is a few consecutive tokens of one chunk, as four numbers: its first row in the batch, its first
position, the position after its last, and the index in `blocks` of its request's block 0.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foveal_engine.kernels.tables import append_blocks, rotary_positions, visible_ends
from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.cache.groups import Group, SlidingWindow
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS

_TILE = 4


@dataclass(frozen=True)
class GroupTables:
    """What differs between groups of layers."""

    slots: Tensor  # [tokens]; where each token's key and value go
    singles: Tensor  # [tiles, 4]; the chunks of one token
    runs: Tensor  # [tiles, 4]; the other chunks, cut up


@dataclass(frozen=True)
class Tables:
    """Views of the array, on the device."""

    positions: Tensor  # [tokens]
    ends: Tensor  # [tokens]; the position after the last that each one sees
    groups: list[GroupTables]
    blocks: Tensor


@dataclass(frozen=True)
class TableSizes:
    """Only the last table's length depends on the contexts, so steps of equal sizes can share a buffer."""

    tokens: int
    singles: int
    runs: int
    groups: int

    @property
    def _lengths(self) -> list[int]:
        return [self.tokens] * 2 + [self.tokens, _TILE * self.singles, _TILE * self.runs] * self.groups

    def total(self, blocks: int) -> int:
        return sum(self._lengths) + blocks

    def view(self, numbers: Tensor) -> Tables:
        positions, ends, *rest, blocks = numbers.split([*self._lengths, len(numbers) - self.total(0)])
        groups = [
            GroupTables(slots, singles.view(-1, _TILE), runs.view(-1, _TILE))
            for slots, singles, runs in zip(rest[::3], rest[1::3], rest[2::3], strict=True)
        ]
        return Tables(positions, ends, groups, blocks)


def lay_out(
    chunks: Sequence[Chunk], groups: Sequence[Group], tile_tokens: int, both_ways: bool = False
) -> tuple[TableSizes, Tensor]:
    """Build the array in main memory."""
    numbers, blocks = array("q", rotary_positions(chunks) + visible_ends(chunks, both_ways)), array("q")
    for number, group in enumerate(groups):
        slots: list[int] = []
        singles: list[int] = []
        runs: list[int] = []
        window = group.window if isinstance(group, SlidingWindow) else None
        for chunk in chunks:
            start, end, row, table = chunk.start, chunk.end, len(slots), chunk.tables[number]
            origin, tiles = append_blocks(blocks, table, chunk, window), singles if end - start == 1 else runs
            for first in range(start, end, tile_tokens):
                tiles += row + first - start, first, min(first + tile_tokens, end), origin
            slots += [table[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in range(start, end)]
        numbers.extend(slots + singles + runs)
    sizes = TableSizes(len(slots), len(singles) // _TILE, len(runs) // _TILE, len(groups))
    return sizes, torch.frombuffer(numbers + blocks, dtype=torch.int64)
