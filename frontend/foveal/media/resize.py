"""Resize and normalise exactly as transformers' image processors do."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray
from PIL import Image

from foveal.media.content import Size
from foveal.media.options import FLAG, Key

_Mean = Annotated[float, Meta(ge=-1000, le=1000)]
_Positive = Annotated[float, Meta(ge=1e-5, le=1000)]

PIXEL_KEYS = {
    "resample": Key(Literal[0, 1, 2, 3], "0 (nearest), 1 (Lanczos), 2 (bilinear) or 3 (bicubic)"),
    "do_convert_rgb": Key(Literal[True], "true, since the weights read RGB"),
    "do_rescale": FLAG,
    "rescale_factor": Key(_Positive, "a number from 0.00001 to 1000"),
    "do_normalize": FLAG,
    "image_mean": Key(_Mean, "one or three numbers from -1000 to 1000", per_channel=True),
    "image_std": Key(_Positive, "one or three numbers from 0.00001 to 1000", per_channel=True),
}


class Resizer(Struct, frozen=True):
    """The two libraries round differently, by up to two levels, so the processor's own choice is followed."""

    library: Literal["torchvision", "pil"]
    resample: Image.Resampling

    def __call__(self, image: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
        """Channels first. This runs in the media workers."""
        if self.library == "pil":
            picture = Image.fromarray(image.transpose(1, 2, 0))
            return np.asarray(picture.resize((size.width, size.height), self.resample)).transpose(2, 0, 1)
        # Imported late, so that planning an item needs no torch. The workers have it loaded already.
        import torch
        from torchvision.transforms.v2 import InterpolationMode, functional

        mode = InterpolationMode[self.resample.name.replace("NEAREST", "NEAREST_EXACT")]
        return np.asarray(functional.resize(torch.from_numpy(image), [size.height, size.width], mode))


def resizer(processor: Any, given: Mapping[str, Any]) -> Resizer:
    """From a processor's settings, and the options that override them."""
    from transformers.utils.import_utils import is_torchvision_greater_or_equal

    library: Any = getattr(processor, "backend", "torchvision")
    resample = Image.Resampling(given.get("resample", processor.resample))
    has_lanczos = library == "pil" or is_torchvision_greater_or_equal("0.27")
    lacking = resample == Image.Resampling.LANCZOS and not has_lanczos
    return Resizer(library, Image.Resampling.BICUBIC if lacking else resample)


def normalization(processor: Any, given: Mapping[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the standard deviation of each channel, in levels of 0 to 255."""

    def setting(name: str) -> Any:
        return given.get(name, getattr(processor, name))

    scale = 1 / setting("rescale_factor") if setting("do_rescale") else 1.0
    mean, std = (setting("image_mean"), setting("image_std")) if setting("do_normalize") else (0, 1)
    return tuple((np.broadcast_to(mean, 3) * scale).tolist()), tuple(
        (np.broadcast_to(std, 3) * scale).tolist()
    )
