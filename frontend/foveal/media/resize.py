"""Resize exactly as transformers' image processors do. This runs in the media workers."""

from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image

from foveal.media.item import Size


class Resizer(Struct, frozen=True):
    """The two libraries round differently, by up to two levels, so the processor's own choice is followed."""

    library: Literal["torchvision", "pil"]
    resample: Image.Resampling

    def __call__(self, image: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
        """Channels first."""
        if self.library == "pil":
            picture = Image.fromarray(image.transpose(1, 2, 0))
            return np.asarray(picture.resize((size.width, size.height), self.resample)).transpose(2, 0, 1)
        # Imported late, so that planning an item needs no torch. The workers have it loaded already.
        import torch
        from torchvision.transforms.v2 import InterpolationMode, functional

        mode = InterpolationMode[self.resample.name.replace("NEAREST", "NEAREST_EXACT")]
        return np.asarray(functional.resize(torch.from_numpy(image), [size.height, size.width], mode))
