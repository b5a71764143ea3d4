"""Read an image's size, or its pixels as a person would see them. This runs in the media workers."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from foveal.media.content import FileData, Raster, Size, open_bytes
from foveal.media.display import flatten, is_srgb, read_orientation, to_srgb, upright
from foveal.media.item import MAX_PIXELS, MediaError, check_pixels

_KINDS = {
    rb"%PDF": "a PDF",
    rb"(<\?xml.*?)?(<!doctype svg|<svg)": "an SVG",
    rb"(<\?xml.*?|<!--.*?)?<(!doctype html|html|head|body)": "an HTML page",
    rb"<\?xml": "an XML document",
    rb'[{\[]\s*["{]': "JSON",
    rb"PK\x03\x04": "a ZIP archive",
    rb"#EXTM3U|ffconcat": "a playlist",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "a JPEG XL image",
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|....ftyp(avi|hei|mif)": "a damaged image",
    rb"RIFF....WAVE|ID3|fLaC|....ftypM4A": "a sound file",
    rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ": "a video",
}
# Only these are allowed, since some of Pillow's other readers start programs, such as Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM", "ICO")

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


class NotAnImage(MediaError):
    """No reader knows these bytes."""


def probe(data: FileData) -> Size:
    """Read the size from the header, without decoding."""
    with opened(data) as image:
        sideways = _orientation(image, data) >= 5
        return Size(image.width, image.height) if sideways else Size(image.height, image.width)


def is_plain(data: FileData) -> bool:
    """Whether it is a JPEG or PNG for which a mere conversion to RGB gives the same as `decode`."""
    with opened(data) as image:
        is_8_bits = image.mode in ("1", "L", "P", "RGB") and not image.has_transparency_data
        return (
            image.format in ("JPEG", "MPO", "PNG")
            and is_8_bits
            and _orientation(image, data) == 1
            and is_srgb(image.info.get("icc_profile") or b"", image.mode)
        )


def decode(data: FileData | Raster) -> NDArray[np.uint8]:
    """Decode to upright sRGB of `[height, width, 3]`. An animation gives its first frame."""
    if isinstance(data, Raster):
        image = Image.frombytes(data.mode, (data.width, data.height), data.pixels)
        return np.array(upright(to_srgb(image, data.profile), data.orientation))
    with opened(data) as image:
        return shown(image, _orientation(image, data))


def shown(image: Image.Image, orientation: int) -> NDArray[np.uint8]:
    return np.array(upright(to_srgb(flatten(image), image.info.get("icc_profile") or b""), orientation))


@contextmanager
def opened(data: FileData) -> Iterator[Image.Image]:
    try:
        with open_bytes(data) as file, Image.open(file, formats=_FORMATS) as image:
            check_pixels(image.width, image.height)
            yield image
    except MediaError:
        raise
    except UnidentifiedImageError as error:
        kind = describe(data) or "not an image in a format that can be read"
        raise NotAnImage(f"is {kind}; send one of {', '.join(_FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise MediaError(f"is above the limit of {MAX_PIXELS} pixels") from error
    except Exception as error:  # Pillow's readers raise many kinds on damaged bytes
        raise MediaError(f"is a damaged image: {error}") from error


def _orientation(image: Image.Image, data: FileData) -> int:
    if image.format == "PNG" and "exif" not in image.info and (exif := _late_exif(data)):
        image.info["exif"] = exif
    return read_orientation(image)


def _late_exif(png: FileData) -> bytes | None:
    """Find an EXIF chunk that follows the pixels. Pillow would find it only by decoding them."""
    with open_bytes(png) as file:
        file.seek(8)
        while len(head := file.read(8)) == 8:
            length = int.from_bytes(head[:4])
            if head[4:] == b"eXIf":
                return file.read(length)
            file.seek(length + 4, os.SEEK_CUR)
    return None


def describe(data: FileData) -> str | None:
    """Say what kind of file this is, for the error when it is not what it was sent as."""
    with open_bytes(data) as file:
        start = file.read(1024)
    if not start:
        return "empty"
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    flags = re.IGNORECASE | re.DOTALL
    return next((name for pattern, name in _KINDS.items() if re.match(pattern, start, flags)), None)
