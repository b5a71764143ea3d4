"""Read a JPEG that lacks its last bytes, if nothing visible is lost. This runs in the media workers."""

import io
import random

import numpy as np
from PIL import Image

from foveal.media.item import MediaError

_END = b"\xff\xd9"
_NOISE = random.Random(0).randbytes(4096).replace(b"\xff", b"")
# The decoder goes on after each restart marker, if the file uses them.
_FILLER = b"".join(_NOISE + bytes([0xFF, 0xD0 + number % 8]) for number in range(32))
_VISIBLE_LEVELS, _MOST_PIXELS, _MOST_SHARE = 16, 1024, 0.01


def decode(data: bytes) -> Image.Image:
    """Decode it twice, with different bytes for the lost ones. The pixels that differ depended on those."""
    image, other = (
        Image.open(io.BytesIO(data.removesuffix(b"\xff") + filler + _END), formats=["JPEG"])
        for filler in (b"", _FILLER)
    )
    ours, theirs = np.atleast_3d(np.asarray(image), np.asarray(other))
    lost = np.count_nonzero((np.maximum(ours, theirs) - np.minimum(ours, theirs)).max(2) > _VISIBLE_LEVELS)
    if lost > min(_MOST_PIXELS, _MOST_SHARE * image.width * image.height):
        raise MediaError("is a damaged image: it is truncated, and a visible part is missing")
    return image
