"""The transform that makes a small picture for a person to look at."""

import io
from typing import ClassVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image


class Thumbnail(Struct, frozen=True, tag=True):
    """Its one tile is a JPEG file of the whole picture, with no side longer than `side`."""

    mean: ClassVar[tuple[float, ...]] = ()
    std: ClassVar[tuple[float, ...]] = ()
    form: ClassVar[tuple[int, ...]] = ()

    side: int

    def apply(self, image: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        picture, file = Image.fromarray(image.transpose(1, 2, 0)), io.BytesIO()
        picture.thumbnail((self.side, self.side))
        picture.save(file, "JPEG", quality=85)
        return [np.frombuffer(file.getbuffer(), np.uint8)]
