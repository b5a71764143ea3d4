"""Lay out a step's chunks as one array of integers, so that one upload tells the kernels their work.

A tile is a few consecutive tokens of one chunk, as four numbers: its first row in the batch, its first
position, the position after its last, and where its request's blocks begin in `blocks`.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS

_TILE = 4


@dataclass(frozen=True)
class Tables:
    """Views of the array, on the device."""

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]; where each token's key and value go
    singles: Tensor  # [tiles, 4]; the chunks of one token
    runs: Tensor  # [tiles, 4]; the other chunks, cut up
    blocks: Tensor


@dataclass(frozen=True)
class TableSizes:
    """Only the last table's length depends on the contexts, so steps of one layout can share a buffer."""

    tokens: int
    singles: int
    runs: int

    def size(self, blocks: int) -> int:
        return 2 * self.tokens + _TILE * (self.singles + self.runs) + blocks

    def view(self, numbers: Tensor) -> Tables:
        sizes = [self.tokens, self.tokens, _TILE * self.singles, _TILE * self.runs]
        positions, slots, singles, runs, blocks = numbers.split([*sizes, len(numbers) - sum(sizes)])
        return Tables(positions, slots, singles.view(-1, _TILE), runs.view(-1, _TILE), blocks)


def lay_out(chunks: Sequence[Chunk], tile_tokens: int) -> tuple[TableSizes, Tensor]:
    """The array, in main memory."""
    positions: list[int] = []
    slots: list[int] = []
    singles: list[int] = []
    runs: list[int] = []
    blocks: list[int] = []
    for chunk in chunks:
        start, end, row = chunk.start, chunk.end, len(positions)
        tiles = singles if end - start == 1 else runs
        for first in range(start, end, tile_tokens):
            tiles += row + first - start, first, min(first + tile_tokens, end), len(blocks)
        own = range(start, end)
        positions += range(start + chunk.shift, end + chunk.shift)
        slots += [chunk.blocks[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in own]
        blocks += chunk.blocks
    numbers = array("q", positions + slots + singles + runs + blocks)
    layout = TableSizes(len(positions), len(singles) // _TILE, len(runs) // _TILE)
    return layout, torch.frombuffer(numbers, dtype=torch.int64)
