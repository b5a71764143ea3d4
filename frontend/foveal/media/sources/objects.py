"""Copy a Python caller's images and sound samples, from Pillow, numpy and torch."""

import struct
import threading
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from PIL import Image

from foveal.media.content import Raster
from foveal.media.display import flatten, read_orientation, to_levels, white_of
from foveal.media.item import MediaError, check_pixels

_MOST_CHANNELS = 8
_MOST_BYTES = 2**31
_FLOAT_FORMAT = 3
_CHANNELS = range(1, 5)
_loading = threading.Lock()  # Pillow reads a file on first use, and several prompts may share the image


def is_array(value: object) -> bool:
    return hasattr(value, "ndim") and hasattr(value, "__array__")


def is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or (is_array(value) and value.ndim < 4)


def copy_image(value: object) -> Raster:
    if isinstance(value, Image.Image):
        return _copy(value)
    if not is_array(value):
        kind = type(value).__name__
        raise MediaError(f"is of type {kind}; give a PIL image, an array, a tensor, bytes, a path or a URL")
    return _copy(Image.fromarray(_levels(value, stacked=False)[0]))


def copy_frames(stack: object) -> list[Raster]:
    """Copy the frames of an array whose first axis is time."""
    return [_copy(Image.fromarray(frame)) for frame in _levels(stack, stacked=True)]


def _copy(image: Image.Image) -> Raster:
    check_pixels(image.width, image.height)
    try:
        with _loading:
            image.load()
            orientation = read_orientation(image)
        flat = flatten(image)
        profile = image.info.get("icc_profile") or b""
        return Raster(flat.mode, flat.width, flat.height, flat.tobytes(), profile, orientation)
    except Exception as error:  # Pillow raises many kinds for a damaged or closed file
        raise MediaError(f"is a damaged or closed image: {error}") from error


def _as_array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):  # a tensor, perhaps on a GPU or of a type that numpy lacks
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    return np.asarray(value)


def _levels(value: Any, stacked: bool) -> NDArray[np.uint8]:
    """Convert to uint8 of `[pictures, height, width]`, then channels if several, all on one scale."""
    is_tensor = hasattr(value, "detach")
    shape, array = tuple(value.shape), _as_array(value)
    array = array if stacked else array[None]
    array = array[..., None] if array.ndim == 3 and not stacked else array
    # Where both axes could be the channels, torch has them first and numpy last.
    axes = [axis for axis in ((1, 3) if is_tensor else (3, 1)) if array.ndim == 4]
    axes = sorted((a for a in axes if array.shape[a] in _CHANNELS), key=lambda a: array.shape[a] != 3)
    if len(shape) == 2 and axes:
        axes = [3]
    if not axes or not array.size or array.dtype.kind not in "buif":
        wanted = ("frames, then " if stacked else "") + "height and width, with 1 to 4 channels first or last"
        raise MediaError(f"has shape {shape} and type {array.dtype}, but must be numbers in {wanted}")
    white = white_of(array)
    if white is None:
        found = f"has values from {array.min():g} to {array.max():g}"
        raise MediaError(f"{found}, but pixels run from 0 to 1, 255 or 65535; do not normalise them")
    levels = np.moveaxis(to_levels(array, white), axes[0], 3)
    return levels[..., 0] if levels.shape[3] == 1 else levels


class Samples(Struct, frozen=True):
    values: Any  # an array, a tensor or a list
    rate: int

    def as_wav(self) -> bytes:
        """Write the samples as a WAV file, which is then decoded like any other."""
        array = self._by_time()
        if (size := array.size * 4) > _MOST_BYTES:
            raise MediaError(f"has {array.size} samples, above the limit of {_MOST_BYTES // 4}")
        if array.dtype.kind in "iu":
            half = 2 ** (8 * array.dtype.itemsize - 1)
            array = array / half - (array.dtype.kind == "u")
        channels = array.shape[1]
        form = struct.pack(
            "<HHIIHH", _FLOAT_FORMAT, channels, self.rate, self.rate * channels * 4, channels * 4, 32
        )
        chunks = struct.pack("<4s4sI16s4sI", b"WAVE", b"fmt ", len(form), form, b"data", size)
        return struct.pack("<4sI", b"RIFF", len(chunks) + size) + chunks + array.astype("<f4").tobytes()

    def _by_time(self) -> NDArray[Any]:
        """Return an array of `[samples, channels]`, taking the shorter axis for the channels."""
        try:
            array = _as_array(self.values)
        except ValueError as error:
            raise MediaError(f"is not an array of samples: {error}") from error
        kind, shape = array.dtype, array.shape
        array = array[:, None] if array.ndim == 1 else array
        is_sample = kind.kind == "f" or (kind.kind in "iu" and kind.itemsize <= 4)
        if not (is_sample and array.ndim == 2 and 0 < min(array.shape) <= _MOST_CHANNELS):
            wanted = f"floats, or integers of up to 32 bits, in 1 to {_MOST_CHANNELS} channels"
            raise MediaError(f"has shape {shape} and type {kind}, but must be {wanted}")
        return array if array.shape[1] <= array.shape[0] else array.T
