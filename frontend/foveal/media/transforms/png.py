"""The transform for a remote worker that takes image files and resizes them itself."""

import io
from typing import ClassVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image


class Png(Struct, frozen=True, tag=True):
    """Its one tile is the whole picture as a PNG file."""

    mean: ClassVar[tuple[float, ...]] = ()
    std: ClassVar[tuple[float, ...]] = ()
    form: ClassVar[tuple[int, ...]] = ()

    def apply(self, image: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        file = io.BytesIO()
        Image.fromarray(image.transpose(1, 2, 0)).save(file, "PNG", compress_level=1)
        return [np.frombuffer(file.getbuffer(), np.uint8)]
