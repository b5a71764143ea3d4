"""Decode the valid images that Pillow cannot read. This runs in the media workers.

They are a TIFF with colour in floats or wide integers, and an AVIF whose alpha plane has no size.
"""

import numpy as np
import tifffile
from PIL import Image

from foveal.media.content import FileData, open_bytes
from foveal.media.display import to_levels, upright, white_of
from foveal.media.item import MAX_PIXELS, MediaError
from foveal.media.workers import tiff
from foveal.media.workers.containers import open_container, orientation_of, profile_of
from foveal.media.workers.kinds import start_of

_MOST_BYTES = 2**30
_LIMIT = {"max_pixels": str(MAX_PIXELS)}


def decode(data: FileData, number: int) -> Image.Image | None:
    """Return the file's picture of this number, upright, or `None` if it is of neither kind."""
    try:
        if tiff.is_tiff(data):
            return _deep_tiff(data, number)
        return _avif_with_alpha(data) if start_of(data, 12)[4:] == b"ftypavif" else None
    except MediaError:
        raise
    except Exception:  # it is damaged, and Pillow's error says more
        return None


def _deep_tiff(data: FileData, number: int) -> Image.Image | None:
    with open_bytes(data) as file, tifffile.TiffFile(file) as pictures:
        page = pictures.pages[number].aspage()
        if page.photometric != tifffile.PHOTOMETRIC.RGB or page.samplesperpixel not in (3, 4):
            return None
        if page.nbytes > _MOST_BYTES:
            raise MediaError(f"has {page.nbytes} bytes of samples, above the limit of {_MOST_BYTES}")
        values = np.nan_to_num(
            np.moveaxis(page.asarray(maxworkers=1), page.axes.index("S"), -1), posinf=0, neginf=0
        )
        white = white_of(values) or max(float(values.max()), 1e-6)
        has_alpha = any(page.extrasamples)
        image = Image.fromarray(to_levels(values[..., : 3 + has_alpha], white))
        if page.extrasamples == (tifffile.EXTRASAMPLE.ASSOCALPHA,):
            image = Image.frombytes("RGBa", image.size, image.tobytes()).convert("RGBA")
        image.info["icc_profile"] = page.iccprofile
        return upright(image, page.tags.valueof("Orientation", 1))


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
