"""Describe a step's chunks as integers, which is how the native and the Triton attention read them."""

from array import array
from collections.abc import Sequence
from typing import TypeAlias

from foveal_engine.scheduler.batch import Chunk
from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, blocks_for

Integers: TypeAlias = "array[int]"

NO_WINDOW = 2**30  # longer than any context


def rotary_positions(chunks: Sequence[Chunk]) -> list[int]:
    return [p for chunk in chunks for p in range(chunk.start + chunk.shift, chunk.end + chunk.shift)]


def visible_ends(chunks: Sequence[Chunk], both_ways: bool) -> list[int]:
    """For each token, the position after the last that it sees. With `both_ways` a span sees all itself."""
    ends: list[int] = []
    for chunk in chunks:
        row = len(ends)
        ends += range(chunk.start + 1, chunk.end + 1)
        for feed in chunk.feeds if both_ways else ():
            stop = feed.offset + feed.length
            ends[row + feed.offset : row + stop] = [chunk.start + stop] * feed.length
    return ends


def first_visible(chunk: Chunk, window: int | None) -> int:
    """The earliest position that any of the chunk's tokens sees."""
    return max(chunk.start + 1 - window, 0) if window else 0


def append_blocks(blocks: Integers, table: Sequence[int], chunk: Chunk, window: int | None) -> int:
    """Append the blocks that the chunk reads, and return the index that its block 0 would have."""
    first, stop = first_visible(chunk, window) // BLOCK_TOKENS, blocks_for(chunk.end)
    if len(table) < stop:
        raise IndexError(f"{len(table)} blocks cannot hold {chunk.end} tokens")
    blocks.extend(table[first:stop])
    return len(blocks) - stop
