"""A tower's attention through the Triton kernel: one launch for pictures and windows of any sizes."""

import functools

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.copies import upload
from foveal_engine.kernels.cuda.tiles import LEAST_SIDE, side

MOST_SIZE = 128  # of a head, whose tiles must fit shared memory

# By the columns of a head: a tile's rows, the keys of a round, and the rounds that are loaded ahead.
_TILES = {64: (64, 64, 3), 80: (128, 64, 3), MOST_SIZE: (64, 64, 2)}
_FLOAT32 = (32, 32, 2)  # it is multiplied without tensor cores


def attend_within(
    x: Tensor, heads: int, scale: float, segments: tuple[tuple[int, int], ...], rows: slice
) -> Tensor:
    """Attend from some of `[rows, queries then keys then values]`. A segment is a length and a number."""
    from foveal_engine.kernels.cuda.programs import tower as programs

    size = x.shape[1] // (3 * heads)
    main = max(side(size + 1) // 2, LEAST_SIDE)
    rest = side(size - main) if size > main else 0
    tile = next(tile for columns, tile in _TILES.items() if size <= columns)
    tile_rows, keys, stages = tile if x.itemsize == 2 else _FLOAT32
    tiles = _tiles(segments, rows.start, rows.stop, tile_rows, x.device)
    out = x.new_empty((rows.stop - rows.start, heads * size))
    programs.attend_within[tiles.shape[0], heads](
        *(x.contiguous(), out, tiles, rows.start, scale),
        HEADS=heads,
        SIZE=size,
        MAIN=main,
        REST=rest,
        ROWS=tile_rows,
        KEYS=keys,
        num_stages=stages,
    )
    return out


@functools.lru_cache(8)
def _tiles(
    segments: tuple[tuple[int, int], ...], first: int, stop: int, tile_rows: int, device: torch.device
) -> Tensor:
    tiles, end = list[tuple[int, ...]](), 0
    for length, number in segments:
        for _ in range(number):
            start, end = end, end + length
            rows = range(max(start, first), min(end, stop), tile_rows)
            tiles += [(row, min(row + tile_rows, rows.stop), start, end) for row in rows]
    return upload(torch.tensor(tiles, dtype=torch.int32), device)
