"""The transform for a remote worker that takes image files and resizes them itself."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.media.transforms.opaque import OpaqueTiles


class Png(OpaqueTiles, frozen=True, tag=True):
    """Its one tile is the whole picture as a PNG file."""

    def apply(self, image: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        file = io.BytesIO()
        Image.fromarray(image.transpose(1, 2, 0)).save(file, "PNG", compress_level=1)
        return [np.frombuffer(file.getbuffer(), np.uint8)]
