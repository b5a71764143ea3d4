"""Resize and normalise exactly as transformers' image processors do."""

import platform
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray
from PIL import Image

from foveal.media.content import Size
from foveal.media.options import FLAG, Key, fixed

Defaults = Mapping[str, Any]  # the settings of one of transformers' processors, as plain data

_ARM = ("aarch64", "arm64")
_Mean = Annotated[float, Meta(ge=-1000, le=1000)]
_Positive = Annotated[float, Meta(ge=1e-5, le=1000)]

PIXEL_KEYS = {
    "resample": Key(Literal[0, 1, 2, 3], "0 (nearest), 1 (Lanczos), 2 (bilinear) or 3 (bicubic)"),
    "do_convert_rgb": fixed(True, "since the weights read RGB"),
    "do_rescale": FLAG,
    "rescale_factor": Key(_Positive, "a number from 0.00001 to 1000"),
    "do_normalize": FLAG,
    "image_mean": Key(_Mean, "one or three numbers from -1000 to 1000", per_channel=True),
    "image_std": Key(_Positive, "one or three numbers from 0.00001 to 1000", per_channel=True),
}
NORMALIZATION_KEYS = PIXEL_KEYS.keys() - {"resample", "do_convert_rgb"}


class Resizer(Struct, frozen=True):
    """Resizes with the processor's own library, since the two round differently by up to two levels."""

    library: Literal["torchvision", "pil"]
    resample: Image.Resampling

    def __call__(self, image: NDArray[np.uint8], size: Size) -> NDArray[np.uint8]:
        """Resize a picture that has its channels first. This runs in the media workers."""
        if self.library == "pil":
            picture = Image.fromarray(image.transpose(1, 2, 0))
            return np.asarray(picture.resize((size.width, size.height), self.resample)).transpose(2, 0, 1)
        return _resize_as_torchvision(image, size, self.resample)


def _resize_as_torchvision(
    image: NDArray[np.uint8], size: Size, resample: Image.Resampling
) -> NDArray[np.uint8]:
    """Make the torch call that torchvision makes. Importing torchvision itself would take seconds."""
    import torch  # here, since the frontend does without it; the media workers have it loaded

    if image.shape[1:] == (size.height, size.width):
        return image
    batch = torch.from_numpy(image)[None]
    if batch.is_contiguous(memory_format=torch.channels_last):
        # Only with this stride does torch keep the layout, in which it is fastest.
        batch = batch.as_strided(batch.shape, (batch.numel(), *batch.stride()[1:]))
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if resample == Image.Resampling.BILINEAR and not (has_vectors or platform.machine() in _ARM):
        batch = batch.float()
    mode = resample.name.lower().replace("nearest", "nearest-exact")
    resized = torch.nn.functional.interpolate(
        batch, (size.height, size.width), mode=mode, antialias=resample != Image.Resampling.NEAREST
    )[0]
    return np.asarray(resized.round_().byte() if resized.is_floating_point() else resized)


def pixel_defaults(processor: Any, *names: str) -> Defaults:
    """Read a processor's pixel settings and those in `names`. One that it lacks is `None`."""
    stated = {name: getattr(processor, name, None) for name in (*PIXEL_KEYS, *names)}
    return stated | {"library": getattr(processor, "backend", "torchvision")}


def resizer(defaults: Defaults, given: Mapping[str, Any]) -> Resizer:
    """Make the resizer for a processor's settings and the options that override them."""
    return Resizer(defaults["library"], Image.Resampling(given.get("resample", defaults["resample"])))


def normalization(
    defaults: Defaults, given: Mapping[str, Any]
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the standard deviation of each channel, in levels of 0 to 255."""
    settings = {**defaults, **given}
    scale = 1 / settings["rescale_factor"] if settings["do_rescale"] else 1.0
    mean, std = (settings["image_mean"], settings["image_std"]) if settings["do_normalize"] else (0, 1)
    mean, std = (tuple((np.broadcast_to(values, 3) * scale).tolist()) for values in (mean, std))
    return mean, std
