"""SmolVLM's geometry: a picture becomes a grid of square tiles, then one tile of the whole."""

import math
from itertools import product
from typing import ClassVar, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from foveal.media.content import Region, Size
from foveal.media.item import MAX_UNITS
from foveal.media.transforms.resize import Resizer


class Tiling(Struct, frozen=True, tag=True, kw_only=True):
    """Sizes are computed in floats, as the processor does, because the rounding changes tile counts."""

    form: ClassVar[tuple[int, ...]] = ()

    size: int | Size | None  # the longest edge, or both edges, or None for the picture's own
    tile: int
    split: bool
    resize: Resizer
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def grid(self, size: Size) -> tuple[int, int]:
        """The rows and columns of tiles, or (0, 0) if there is only the tile of the whole picture."""
        canvas = self._canvas(self._scaled(size))
        rows, columns = canvas.height // self.tile, canvas.width // self.tile
        return (rows, columns) if rows * columns > 1 else (0, 0)

    def within(self, max_pixels: int, size: Size) -> Self:
        """Find the largest layout, up to this one, whose grid has at most `max_pixels`, or else one tile."""
        tiles, tiling = max_pixels // self.tile**2, self
        across = min(max(self.grid(size)) - 1, tiles, MAX_UNITS) or 1
        while across > 0 and math.prod(tiling.grid(size)) > tiles:
            tiling, across = replace(self, size=across * self.tile), across - 1
        return tiling

    def source_size(self, size: Size) -> Size:
        """The size at which to draw a page that was planned at this one."""
        scaled = self._scaled(size)
        return scaled if self.grid(scaled) == self.grid(size) else size

    def apply(self, image: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        size, tile = Size(*image.shape[1:]), self.tile
        scaled = self._scaled(size)
        canvas = self.resize(self.resize(image, scaled), self._canvas(scaled))
        rows, columns = self.grid(size)
        tiles = [
            canvas[:, row * tile : (row + 1) * tile, column * tile : (column + 1) * tile]
            for row in range(rows)
            for column in range(columns)
        ]
        return [*tiles, self.resize(canvas, Size(tile, tile))]

    def regions(self, size: Size) -> tuple[Region, ...]:
        """The part of the picture that each tile shows."""
        grid = Size(*self.grid(size))
        places = product(range(grid.height), range(grid.width))
        return (*(Region().part(row, column, Size(1, 1), grid) for row, column in places), Region())

    def _scaled(self, size: Size) -> Size:
        """Scale to `self.size`. If that is a longest edge, the other side is rounded up to be even."""
        if not isinstance(self.size, int):
            return self.size or size
        short = _shorter_side(size, self.size)
        return _oriented(size, self.size, max(short + short % 2, 1))

    def _canvas(self, size: Size) -> Size:
        """Stretch both sides up to whole tiles."""
        if not self.split:
            return Size(self.tile, self.tile)
        long = math.ceil(max(size.height, size.width) / self.tile) * self.tile
        return _oriented(size, long, max(math.ceil(_shorter_side(size, long) / self.tile), 1) * self.tile)


def _shorter_side(size: Size, longer_side: int) -> int:
    aspect = size.width / size.height
    return int(longer_side / aspect if size.width >= size.height else longer_side * aspect)


def _oriented(like: Size, long: int, short: int) -> Size:
    return Size(short, long) if like.width >= like.height else Size(long, short)
