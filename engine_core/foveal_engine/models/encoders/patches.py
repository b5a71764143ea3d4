"""Cut a unit into patches, and put them in the order in which a tower's rows hold them.

Attention does not care for that order. So the patches of a cell, which become one row of the decoder, are
neighbours, and so are the cells of a window.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foveal_engine.kernels.cuda.copies import upload
from foveal_engine.layers.base import Segments
from foveal_engine.models.inputs import upload_pixels
from foveal_shared.messages import Pixels


@dataclass(frozen=True)
class Patching:
    size: int  # of a patch's side, in pixels
    merge: int = 1  # of a cell's side, in patches
    frames: int = 1  # in a patch; a still picture is repeated
    window: int = 0  # of a window's side, in cells
    channels_last: bool = False

    @property
    def values(self) -> int:
        return 3 * self.frames * self.size**2


class PatchGrid(NamedTuple):
    """A unit's size in patches."""

    tiles: int
    lines: int
    columns: int


class PatchOrder(NamedTuple):
    places: Tensor  # [3, patches]: each one's tile, line and column
    cells: Tensor  # [cells]: each one's number, when they are counted line by line
    windows: list[Segments]


class Patches:
    """The patches of a unit, or of like units as if they were its tiles. They stay uint8 until read."""

    def __init__(self, units: Sequence[Pixels], patching: Patching, device: torch.device) -> None:
        data, self._mean, self._std = upload_pixels(units, device)
        size, (height, width) = patching.size, data.shape[-2:]
        # Several pictures are a patch's frames where it has any, and otherwise tiles.
        pictures = data.view(*((len(units), -1) if patching.frames > 1 else (-1, 1)), 3, height, width)
        self.grid = _, lines, columns = PatchGrid(len(pictures), height // size, width // size)
        whole = pictures[..., : lines * size, : columns * size]
        cut = whole.unflatten(4, (columns, size)).unflatten(3, (lines, size))
        self._data, self._patching = cut.permute(0, 3, 5, 1, 2, 4, 6), patching
        self.order = _order(self.grid, patching, device)

    def __len__(self) -> int:
        return math.prod(self.grid)

    def __getitem__(self, rows: slice) -> Tensor:
        """Normalised float32 `[rows, values]`."""
        patches = self._data[tuple(self.order.places[:, rows])].float().sub_(self._mean).div_(self._std)
        # [patch, frame, channel, y, x]
        frames: Tensor = patches.expand(-1, self._patching.frames, -1, -1, -1)
        return frames.movedim(2, -1 if self._patching.channels_last else 1).flatten(1)


@functools.lru_cache(8)
def _order(grid: PatchGrid, patching: Patching, device: torch.device) -> PatchOrder:
    merge, window = patching.merge, patching.window
    lines, columns = grid.lines // merge, grid.columns // merge
    cells, windows = torch.arange(grid.tiles * lines * columns), []
    tile, y, x = torch.cartesian_prod(*map(torch.arange, (grid.tiles, lines, columns))).T
    if window:  # those at the edges are smaller, and those of one size come together, for one call
        top, left = y - y % window, x - x % window
        areas = (lines - top).clamp(max=window) * (columns - left).clamp(max=window)
        cells = (areas * len(cells) + top * columns + left).argsort(stable=True)
        sizes, counts = (part.tolist() for part in areas.unique(return_counts=True))
        windows = [
            Segments(size * merge**2, count // size) for size, count in zip(sizes, counts, strict=True)
        ]
    corners = torch.stack([tile, y * merge, x * merge])[:, cells]
    within = torch.cartesian_prod(*map(torch.arange, (1, merge, merge))).T
    places = (corners[:, :, None] + within[:, None]).flatten(1)
    return PatchOrder(upload(places, device), upload(cells, device), windows)
