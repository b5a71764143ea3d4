"""Run a checkpoint's own processor on one picture, for the generic family. This runs in the media workers."""

import functools
import math
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL import Image

from foveal.media.content import Size
from foveal.media.item import MediaError
from foveal.media.transforms.opaque import OpaqueTiles

_SHRINK = 0.8  # of a side, between two tries to get within `max_pixels`
_LEAST_SIDE = 32


class ModelSource(Struct, frozen=True):
    """Where a checkpoint is, and whether the code that comes with it may run."""

    folder: str
    trust_remote_code: bool = False


@functools.cache
def load_processor(source: ModelSource) -> Any:
    from transformers import AutoProcessor  # importing it takes seconds

    return AutoProcessor.from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)


class Processing(OpaqueTiles, frozen=True, tag=True):
    """A transform whose one tile is the processor's whole output, for a prompt of only the image."""

    source: ModelSource
    kwargs: bytes  # the image processor's, as JSON; a processor may change the dict that it is given
    shrunk: Size | None = None  # what the picture is resized to first

    def source_size(self, size: Size) -> Size:
        """The size at which to draw a page that was planned at this one."""
        return self.shrunk or size

    def apply(self, image: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        import safetensors.torch

        picture = Image.fromarray(image.transpose(1, 2, 0))
        if self.shrunk:
            picture = picture.resize((self.shrunk.width, self.shrunk.height), Image.Resampling.BICUBIC)
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.run(picture).items()}
        return [np.frombuffer(safetensors.torch.save(tensors), np.uint8)]

    def run(self, picture: Image.Image) -> dict[str, Any]:
        processor = load_processor(self.source)
        try:
            out = processor(
                text=[processor.image_token],
                images=[[picture]],
                images_kwargs=msgspec.json.decode(self.kwargs),
                add_special_tokens=False,
                return_tensors="pt",
            )
        except Exception as error:  # processors raise many kinds for a size or an option
            raise MediaError(f"is refused by the model's processor: {error}") from error
        return {name: value for name, value in out.items() if hasattr(value, "contiguous")}


class Measured(Struct, frozen=True, tag=True):
    transform: Processing
    tokens: tuple[int, ...]
    shape: tuple[int, ...]  # of the pixel values
    nbytes: int
    patches: Size | None  # the grid of patches, if the processor gives one


class Question(Struct, frozen=True):
    """Asks what a picture of this size costs. A media worker processes a blank one to find out."""

    transform: Processing
    size: Size
    max_pixels: int | None = None

    def answer(self) -> Measured:
        """Measure the picture, shrinking it until its layout is within `max_pixels` or can get no smaller."""
        copies = getattr(load_processor(self.transform.source).image_processor, "temporal_patch_size", 1)
        size, best = self.size, self._measure(None)
        scale = math.sqrt(min((self.max_pixels or 0) / (size.height * size.width), 1))
        while self.max_pixels and math.prod(best.shape) > 3 * copies * self.max_pixels:
            shrunk = Size(
                *(max(int(side * scale), min(side, _LEAST_SIDE)) for side in (size.height, size.width))
            )
            best = min(best, self._measure(shrunk), key=lambda measured: math.prod(measured.shape))
            if max(shrunk.height, shrunk.width) <= _LEAST_SIDE:
                break
            scale *= _SHRINK
        return best

    def _measure(self, shrunk: Size | None) -> Measured:
        size = shrunk or self.size
        out = self.transform.run(Image.new("RGB", (size.width, size.height)))
        grid = out.get("image_grid_thw")
        values = max(out.values(), key=lambda tensor: (tensor.is_floating_point(), tensor.numel()))
        return Measured(
            transform=replace(self.transform, shrunk=shrunk),
            tokens=tuple(out["input_ids"][0].tolist()),
            shape=tuple(values.shape),
            nbytes=sum(tensor.nbytes for tensor in out.values()),
            patches=None if grid is None else Size(*grid[0, 1:].tolist()),
        )
