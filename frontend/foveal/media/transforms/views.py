"""The transform of most families. A view of a picture is a few resizes and crops, and may be tiled."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from foveal.media.content import Region, Size
from foveal.media.item import MAX_PIXELS, MediaError
from foveal.media.transforms.resize import Defaults, Resizer, normalization, resizer


class Window(Struct, frozen=True, tag=True):
    """A crop. Where it reaches outside the picture, it has the colour `fill`."""

    top: int
    left: int
    size: Size
    fill: tuple[int, ...] = (0, 0, 0)

    @classmethod
    def centred(cls, size: Size, on: Size, fill: tuple[int, ...] = (0, 0, 0)) -> Self:
        return cls(int((on.height - size.height) / 2), int((on.width - size.width) / 2), size, fill)

    @classmethod
    def square_around(cls, size: Size, mean: Any) -> Self:
        """Pad a picture to a square, with the colour that normalises to zero."""
        side, fill = max(size.height, size.width), np.broadcast_to(mean, 3) * 255
        return cls.centred(Size(side, side), size, tuple(fill.astype(int).clip(0, 255).tolist()))

    def of(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        height, width = self.size.height, self.size.width
        down, right = max(-self.top, 0), max(-self.left, 0)
        seen = image[:, self.top + down : self.top + height, self.left + right : self.left + width]
        if seen.shape[1:] == (height, width):
            return seen
        padded = np.full((height, width, 3), self.fill, np.uint8).transpose(2, 0, 1)
        padded[:, down : down + seen.shape[1], right : right + seen.shape[2]] = seen
        return padded


View = tuple[Size | Window, ...]  # applied in order; a size means a resize


class Views(Struct, frozen=True, tag=True, kw_only=True):
    resize: Resizer
    mean: tuple[float, ...]
    std: tuple[float, ...]
    views: tuple[View, ...] = ()
    tile: int | None = None  # every view is split into squares of this side, row by row
    untiled: int = 0  # but for this many at the end
    together: bool = False  # all views are stacked into one tile
    form: tuple[int, ...] = ()

    @classmethod
    def of(cls, defaults: Defaults, given: Mapping[str, Any], tile: int | None = None) -> Self:
        """Make a transform with these settings, and no view yet."""
        mean, std = normalization(defaults, given)
        return cls(resize=resizer(defaults, given), mean=mean, std=std, tile=tile)

    def taking(self, *views: View, **rest: Any) -> Self:
        """Return this transform with these views. Raises `MediaError` if one is too large."""
        for size in (_size_after(step) for view in views for step in view):
            if size.width * size.height > MAX_PIXELS:
                limit = f"the limit of {MAX_PIXELS} pixels"
                raise MediaError(f"would be resized to {size.width}x{size.height}, above {limit}")
        return replace(self, views=views, **rest)

    @property
    def nbytes(self) -> int:
        """The bytes of one picture's tiles."""
        return sum(3 * size.height * size.width for size in (_size_after(view[-1]) for view in self.views))

    def source_size(self, size: Size) -> Size:
        """The size at which to draw a page that was planned at this one. A crop counts the planned pixels."""
        firsts = [view[0] for view in self.views if view and isinstance(view[0], Size)]
        if len(firsts) < len(self.views):
            return size
        return Size(max(first.height for first in firsts), max(first.width for first in firsts))

    def apply(self, image: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        tiles = []
        for number, view in enumerate(self.views):
            seen = image
            for step in view:
                seen = self.resize(seen, step) if isinstance(step, Size) else step.of(seen)
            tiles += [window.of(seen) for window in self._windows(number, Size(*seen.shape[1:]))]
        return [np.stack(tiles)] if self.together else tiles

    def regions(self, size: Size) -> tuple[Region, ...]:
        """The part of the picture that each tile shows."""
        regions = []
        for number, view in enumerate(self.views):
            region, seen = Region(), size
            for step in view:
                if isinstance(step, Window):
                    region = region.part(step.top, step.left, step.size, seen)
                seen = _size_after(step)
            regions += [
                region.part(w.top, w.left, w.size, seen).clipped() for w in self._windows(number, seen)
            ]
        return (Region(),) if self.together else tuple(regions)

    def _windows(self, view: int, size: Size) -> list[Window]:
        """The tiles of the view with this number."""
        tile = Size(self.tile, self.tile) if self.tile and view < len(self.views) - self.untiled else size
        tops, lefts = range(0, size.height, tile.height), range(0, size.width, tile.width)
        return [Window(top, left, tile) for top in tops for left in lefts]


def _size_after(step: Size | Window) -> Size:
    return step if isinstance(step, Size) else step.size
