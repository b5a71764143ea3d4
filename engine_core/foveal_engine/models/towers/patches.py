"""Towers that take a picture of any size as a list of patches, line by line."""

import math

from torch import Tensor

from foveal_engine.kernels.device import Placement
from foveal_engine.models.base import Tower
from foveal_engine.models.inputs import black, normalize
from foveal_shared.messages import Pixels


class PatchTower(Tower):
    """A unit is `[3, height, width]`, in whole cells. A cell is a square of patches, and gives one row."""

    any_size = True

    def __init__(self, patch: int, merge: int) -> None:
        self._patch, self._cell = patch, patch * merge
        self.patches_per_row = merge**2

    def rows_for(self, pixels: Pixels) -> int:
        shape, cell = pixels.shape, self._cell
        if shape[:-2] != (3,) or any(side < 1 or side % cell for side in shape[1:]):
            raise ValueError(f"the encoder takes one picture in cells of {cell}, not {shape}")
        return shape[1] // cell * (shape[2] // cell)

    def blank(self, rows: int) -> Pixels:
        rows = max(rows, 1)
        columns = max(count for count in range(1, math.isqrt(rows) + 1) if not rows % count)
        return black(rows, (3, rows // columns * self._cell, columns * self._cell))

    def _patches(self, pixels: Pixels, placement: Placement) -> Tensor:
        """Cut a picture into `[lines, columns, values]`. A patch's values have their channels last."""
        patch = self._patch
        lines, columns = (side // patch for side in pixels.shape[1:])
        picture = normalize(pixels, placement).view(3, lines, patch, columns, patch)
        return picture.permute(1, 3, 2, 4, 0).reshape(lines, columns, -1)
