"""Copy a Python caller's samples into a WAV file, which then goes the way of any other."""

import struct
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from foveal.media.item import MediaError

_MOST_CHANNELS = 8
_MOST_BYTES = 2**31
_FLOAT_FORMAT = 3


class Samples(Struct, frozen=True):
    values: Any  # an array, a tensor or a list
    rate: int

    def as_wav(self) -> bytes:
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
        """`[samples, channels]`. The shorter axis is the channels."""
        values = self.values
        if hasattr(values, "detach"):
            values = values.detach().cpu()
            values = values.float() if values.is_floating_point() else values
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise MediaError(f"is not an array of samples: {error}") from error
        kind, shape = array.dtype, array.shape
        array = array[:, None] if array.ndim == 1 else array
        is_sample = kind.kind == "f" or (kind.kind in "iu" and kind.itemsize <= 4)
        if not (is_sample and array.ndim == 2 and 0 < min(array.shape) <= _MOST_CHANNELS):
            wanted = f"floats, or integers of up to 32 bits, in 1 to {_MOST_CHANNELS} channels"
            raise MediaError(f"has shape {shape} and type {kind}, but must be {wanted}")
        return array if array.shape[1] <= array.shape[0] else array.T
