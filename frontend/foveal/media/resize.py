"""Resize exactly as transformers' image processors do. This runs in the media workers."""

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from foveal.media.item import Size


def resize(image: NDArray[np.uint8], size: Size, resample: Resampling) -> NDArray[np.uint8]:
    """Channels first. Pillow's filters round differently, by up to two levels, so torchvision does it."""
    # Imported late, so that planning an item needs no torch. The workers have it loaded already.
    import torch
    import torchvision
    from torchvision.transforms.v2 import InterpolationMode, functional

    mode = InterpolationMode["NEAREST_EXACT" if resample is Resampling.NEAREST else resample.name]
    if (
        mode is InterpolationMode.LANCZOS
        and torch.torch_version.TorchVersion(torchvision.__version__) < "0.27"
    ):
        mode = InterpolationMode.BICUBIC
    resized = functional.resize(torch.from_numpy(image), [size.height, size.width], mode, antialias=True)
    return np.asarray(resized)
