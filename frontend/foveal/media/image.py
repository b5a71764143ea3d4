"""Read an image's size, or its pixels as a person would see them. This runs in the media workers."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from foveal.media.item import MediaError, Size

MAX_PIXELS = 200_000_000
# Named one by one: some of Pillow's other readers start programs, such as Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_OTHER_FILES = {
    b"%pdf": "a PDF",
    b"<!doctype html": "an HTML page",
    b"<html": "an HTML page",
    b"<svg": "an SVG",
}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def probe(data: bytes) -> Size:
    """From the header alone."""
    with _opened(data) as image:
        sideways = _orientation(image) >= 5
        return Size(image.width, image.height) if sideways else Size(image.height, image.width)


def decode(data: bytes) -> NDArray[np.uint8]:
    """Upright RGB, `[height, width, 3]`, with white behind what is transparent."""
    with _opened(data) as image:
        turn = _UPRIGHT.get(_orientation(image))
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        return np.array(image if turn is None else image.transpose(turn))


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise MediaError(f"is {image.width}x{image.height}, above the limit of {MAX_PIXELS} pixels")
            yield image
    except MediaError:
        raise
    except UnidentifiedImageError as error:
        raise MediaError(f"is {_describe(data)}; send one of {', '.join(_FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise MediaError(f"is above the limit of {MAX_PIXELS} pixels") from error
    except Exception as error:  # Pillow's readers raise many kinds on damaged bytes
        raise MediaError(f"is a damaged image: {error}") from error


def _describe(data: bytes) -> str:
    start = data[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for magic, name in _OTHER_FILES.items():
        if start.startswith(magic):
            return name
    return "not an image in a format that can be read" if data else "empty"


def _orientation(image: Image.Image) -> int:
    """The tag as the header has it. `getexif()` may decode a whole PNG, and Pillow turns a TIFF itself."""
    exif = Image.Exif()
    try:
        exif.load(image.info.get("exif", b""))
        tag = exif.get(ExifTags.Base.Orientation)
    except Exception:  # viewers show a picture whose metadata is damaged
        return 1
    return tag if isinstance(tag, int) and tag in _UPRIGHT else 1
