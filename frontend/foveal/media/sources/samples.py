"""Read bare samples of sound, as a live connection sends them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray


def _scaled(values: NDArray[np.integer]) -> NDArray[np.float32]:
    return np.asarray(values / 2**15, np.float32)


def _linear(data: bytes) -> NDArray[np.float32]:
    return _scaled(np.frombuffer(data, "<i2"))


def _mu_law(data: bytes) -> NDArray[np.float32]:
    """G.711: a sign, three bits of exponent and four of mantissa, all inverted."""
    code = (~np.frombuffer(data, np.uint8)).astype(np.int32)
    size = (((code & 15) * 8 + 132) << (code >> 4 & 7)) - 132
    return _scaled(np.where(code & 128, -size, size))


def _a_law(data: bytes) -> NDArray[np.float32]:
    """G.711's other form, in which every second bit is inverted."""
    code = (np.frombuffer(data, np.uint8) ^ 0x55).astype(np.int32)
    exponent = code >> 4 & 7
    size = ((code & 15) * 16 + np.where(exponent, 264, 8)) << np.maximum(exponent - 1, 0)
    return _scaled(np.where(code & 128, size, -size))


# The bytes of a sample, and how to read them.
SAMPLE_FORMATS: dict[str, tuple[int, Callable[[bytes], NDArray[np.float32]]]] = {
    "audio/pcm": (2, _linear),
    "audio/pcmu": (1, _mu_law),
    "audio/pcma": (1, _a_law),
}
