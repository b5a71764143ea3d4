"""The kinds of attention layer, and which blocks of a request each kind needs.

Layers are split into groups of one kind. A block holds 16 positions of one group's layers, and a request
has a block table for each group. All groups have room for equally many layers, so they share one pool.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from foveal_engine.scheduler.cache.pool import BLOCK_TOKENS, blocks_for

_MOST_PADDING = 1.25  # how much more room than layers the sliding groups may have


@dataclass(frozen=True)
class FullAttention:
    """Layers that see every earlier position. A request holds all its blocks, from its admission on."""

    layers: tuple[int, ...]
    slides = False

    def first_block(self, position: int) -> int:
        """The first block that a token at this position reads."""
        return 0

    def longest_hit(self, is_cached: Callable[[int], bool], limit: int) -> int:
        """The most blocks, up to `limit`, that a request can skip."""
        return next((block for block in range(limit) if not is_cached(block)), limit)

    def most_blocks(self, context: int, chunk: int) -> int:
        """The most that one request holds at a time, where a step computes up to `chunk` of its tokens."""
        return blocks_for(context)


@dataclass(frozen=True)
class SlidingWindow:
    """Layers that see the last `window` positions. A request holds those blocks and its next chunk's."""

    layers: tuple[int, ...]
    window: int
    slides = True

    def first_block(self, position: int) -> int:
        return max(position + 1 - self.window, 0) // BLOCK_TOKENS

    def longest_hit(self, is_cached: Callable[[int], bool], limit: int) -> int:
        """A hit needs only the window before it, so the search runs backwards."""
        hit = block = limit
        while block > self.first_block(hit * BLOCK_TOKENS):
            block -= 1
            if not is_cached(block):
                hit = block
        return hit

    def most_blocks(self, context: int, chunk: int) -> int:
        """A chunk may begin at the last position of a block, and the window before that block is held."""
        return min(blocks_for(self.window - 1) + blocks_for(BLOCK_TOKENS - 1 + chunk), blocks_for(context))


Group = FullAttention | SlidingWindow


def group_layers(windows: Sequence[int | None]) -> tuple[Group, ...]:
    """Split layers, given by their windows, into few groups. The full ones come first.

    Full layers hold the most, so their groups have no spare room. The last sliding group may have some.
    """
    full = tuple(layer for layer, window in enumerate(windows) if not window)
    sliding = tuple(layer for layer, window in enumerate(windows) if window)
    size = max(
        size
        for size in range(1, len(full or sliding) + 1)
        if len(full) % size == 0 and len(sliding) + -len(sliding) % size <= _MOST_PADDING * len(sliding)
    )
    widest = max(window or 0 for window in windows)
    return (
        *(FullAttention(full[first : first + size]) for first in range(0, len(full), size)),
        *(SlidingWindow(sliding[first : first + size], widest) for first in range(0, len(sliding), size)),
    )
