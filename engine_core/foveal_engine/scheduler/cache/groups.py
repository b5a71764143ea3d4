"""The kinds of attention layer, and which blocks of a request each kind needs.

Layers are split into groups of one kind. A block holds 16 positions of one group's layers, and a request
has a block table for each group. All groups' blocks are of one size, so they share one pool.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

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


def group_layers(windows: Sequence[int | None], widths: Sequence[int] = ()) -> tuple[Group, ...]:
    """Split layers, given by their windows and their widths, into few groups. The full ones come first.

    Full layers hold the most, so their groups have no spare room, and the sliding groups may have a little.
    Where unlike widths allow no such split, the one with the least spare room is taken.
    """
    if not windows:
        raise ValueError("the model has no attention layer")
    widths = widths or [1] * len(windows)
    full = [layer for layer, window in enumerate(windows) if not window]
    sliding = [layer for layer, window in enumerate(windows) if window]

    def pack(layers: list[int], room: int) -> list[tuple[int, ...]]:
        groups: list[tuple[int, ...]] = []
        left = 0
        for layer in layers:
            if widths[layer] > left:
                groups.append(())
                left = room
            groups[-1] += (layer,)
            left -= widths[layer]
        return groups

    def padding(layers: list[int], room: int) -> float:
        return len(pack(layers, room)) * room / sum(widths[layer] for layer in layers) if layers else 1

    def waste(room: int) -> float:
        ratios = padding(full, room), padding(sliding, room)
        return 0 if ratios[0] == 1 and ratios[1] <= _MOST_PADDING else max(ratios)

    sums = {*accumulate(widths[layer] for layer in full), *accumulate(widths[layer] for layer in sliding)}
    room = min((room for room in sorted(sums, reverse=True) if room >= max(widths)), key=waste)
    widest = max(window or 0 for window in windows)
    return (
        *(FullAttention(layers) for layers in pack(full, room)),
        *(SlidingWindow(layers, widest) for layers in pack(sliding, room)),
    )
