"""Tell a real change in a picture from sensor noise and compression.

Pictures are compared before they are resized, so the verdict is the same at every budget. Noise and a codec's
errors cancel within a few pixels, and a change does not. So each size of window has a limit on its mean.
"""

import math

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image

from foveal.media.content import Region, Size

USUAL_TOLERANCE = 2.0

# For each side of a window, in cells: the most that its mean may move, in brightness and in one colour.
# Each is a little above what H.264 at CRF 23 does to a still photo or screen with the usual noise.
_LIMITS = {1: (40, 56), 3: (16, 24), 8: (7, 10)}
_DEVIATIONS = 6  # a frame has millions of windows
_LEAST_CELL, _MOST_CELLS = 2, 2**21  # a cell's side in pixels; it is larger only above 4K
_MARGIN = 4  # cells around a tile, so that a change on its edge is seen whole
_PLANES = 4

Cells = NDArray[np.uint8]  # planes of brightness, red, green and blue


class Sketch(Struct, frozen=True, tag=True):
    """A picture's means over small cells, and the part of it that each of its tiles shows."""

    size: Size
    regions: tuple[Region, ...]
    data: bytes

    @classmethod
    def of(cls, image: NDArray[np.uint8], regions: tuple[Region, ...]) -> "Sketch":
        """`image` has its channels first."""
        size = Size(*image.shape[1:])
        small = Image.fromarray(image.transpose(1, 2, 0)).reduce(_cell_side(size))
        return cls(size, regions, b"".join(plane.tobytes() for plane in (small.convert("L"), *small.split())))

    def cells(self, tile: int) -> Cells:
        """A view of the cells under a tile."""
        height, width = (
            math.ceil(side / _cell_side(self.size)) for side in (self.size.height, self.size.width)
        )
        left, top, right, bottom = self.regions[tile]
        rows, columns = (
            slice(max(math.floor(first * side) - _MARGIN, 0), math.ceil(last * side) + _MARGIN)
            for first, last, side in ((top, bottom, height), (left, right, width))
        )
        return np.frombuffer(self.data, np.uint8).reshape(_PLANES, height, width)[:, rows, columns]


def has_changed(before: Cells, after: Cells, tolerance: float) -> bool:
    """Whether they differ by more than compression, and noise of this standard deviation, can explain."""
    difference = np.subtract(after, before, dtype=np.int16)
    for side, limits in _LIMITS.items():
        more_noise = max(tolerance - USUAL_TOLERANCE, 0) * math.sqrt(2) / (side * _LEAST_CELL)
        sums = np.abs(_window_sums(difference, side))
        for planes, limit in zip((sums[:1], sums[1:]), limits, strict=True):
            allowed = limit * min(tolerance / USUAL_TOLERANCE, 1) + _DEVIATIONS * more_noise
            if planes.max(initial=0) > allowed * side**2:
                return True
    return False


def _cell_side(size: Size) -> int:
    return max(math.ceil(math.sqrt(size.height * size.width / _MOST_CELLS)), _LEAST_CELL)


def _window_sums(planes: NDArray[np.int16], side: int) -> NDArray[np.int16]:
    """Sum every square of this side. There is none in planes that are smaller."""
    for _ in "down", "across":
        count = max(planes.shape[1] - side + 1, 0)
        sums = planes[:, :count].copy(order="K")
        for shift in range(1, side):
            sums += planes[:, shift : shift + count]
        planes = sums.swapaxes(1, 2)
    return planes
