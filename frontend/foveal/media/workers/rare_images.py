"""Decode, with FFmpeg, the sound images that Pillow turns down. This runs in the media workers.

They are a TIFF with colour in floats, and an AVIF from the encoders that gave its alpha plane no size.
"""

import av
import numpy as np
from PIL import ExifTags, Image

from foveal.media.content import FileData
from foveal.media.display import to_levels, upright, white_of
from foveal.media.item import MAX_PIXELS
from foveal.media.workers import tiff
from foveal.media.workers.containers import open_container, orientation_of, profile_of
from foveal.media.workers.kinds import start_of

_LIMIT = {"max_pixels": str(MAX_PIXELS)}


def decode(data: FileData, number: int) -> Image.Image | None:
    """Return the file's picture of this number, upright, or `None` if it is of neither kind."""
    if tiff.is_tiff(data):
        return _float_tiff(data, number)
    return _avif_with_alpha(data) if start_of(data, 12)[4:] == b"ftypavif" else None


def _float_tiff(data: FileData, number: int) -> Image.Image | None:
    tags, codec = dict(tiff.pages(data))[number], av.CodecContext.create("tiff", "r")
    codec.options = _LIMIT | {"page": str(number + 1)} if number else _LIMIT
    (frame,) = codec.decode(av.Packet(start_of(data, -1)))
    if not (layout := frame.format).name.startswith(("rgbf", "rgbaf")):
        return None
    kind = f"{'<>'[layout.is_big_endian]}f{layout.components[0].bits // 8}"
    rows = np.frombuffer(bytes(frame.planes[0]), kind)
    shape = frame.height, frame.width, len(layout.components)
    values = rows.reshape(frame.height, -1)[:, : shape[1] * shape[2]].reshape(shape)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    image = Image.fromarray(to_levels(values, white_of(values) or max(float(values.max()), 1e-6)))
    image.info["icc_profile"] = tags.get(ExifTags.Base.InterColorProfile)
    return upright(image, tags.get(ExifTags.Base.Orientation, 1))


def _avif_with_alpha(data: FileData) -> Image.Image | None:
    with open_container(data, "mov", **_LIMIT) as container:
        if container is None or len(container.streams.video) != 2:
            return None
        for stream in container.streams.video:
            stream.codec_context.options = _LIMIT
        frames = container.decode(*container.streams.video)
        colour, alpha = sorted(frames, key=lambda frame: -len(frame.format.components))
    if (alpha.width, alpha.height) != (colour.width, colour.height):
        return None
    image = Image.fromarray(np.dstack([colour.to_ndarray(format="rgb24"), alpha.to_ndarray(format="gray")]))
    image.info["icc_profile"] = profile_of(colour)
    return upright(image, orientation_of(colour))
