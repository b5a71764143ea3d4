"""The transform that makes a small picture for a person to look at."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.media.transforms.opaque import OpaqueTiles


class Thumbnail(OpaqueTiles, frozen=True, tag=True):
    """Its one tile is a JPEG file of the whole picture, with no side longer than `side`."""

    side: int

    def apply(self, image: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        picture, file = Image.fromarray(image.transpose(1, 2, 0)), io.BytesIO()
        picture.thumbnail((self.side, self.side))
        picture.save(file, "JPEG", quality=85)
        return [np.frombuffer(file.getbuffer(), np.uint8)]
