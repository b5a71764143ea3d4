"""Make a picture what a viewer would display: upright, opaque, and in 8-bit sRGB."""

import functools
import io
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

# The values that may stand for white, if a type does not say which. Resampling overshoots a little.
_WHITES = (1, 255, 65535, 2**31 - 1)
_OVERSHOOT = 0.25
_UPRIGHT = {  # how to undo each EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The orientation, by the signs of a video's display matrix, which takes (x, y) to (a x + c y, b x + d y).
_OF_MATRIX = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def read_orientation(image: Image.Image) -> int:
    """Read the EXIF orientation from the metadata that is loaded so far. No pixel is decoded."""
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own method decodes
    except Exception:  # viewers show a picture whose metadata is damaged
        return 1
    return tag if isinstance(tag, int) and tag in _UPRIGHT else 1


def orientation_of_matrix(a: int, b: int, c: int, d: int) -> int:
    """Find the orientation nearest to a video's display matrix: a quarter turn, mirrored or not."""
    kept = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    first, second, third, fourth = ((entry > 0) - (entry < 0) for entry in kept)
    return _OF_MATRIX.get((first, second, third, fourth), 1)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def flatten(image: Image.Image) -> Image.Image:
    """Convert to mode L, RGB or CMYK, with white behind what is transparent."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _deep_grey(image)
    if image.mode == "La":
        image = image.convert("LA")
    if image.has_transparency_data:
        flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return flat.convert("L" if image.mode in ("1", "L", "LA") else "RGB")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert a flattened image. Like viewers, ignore a profile that is damaged or for another mode."""
    if transform := _transform(profile, image.mode) if profile else None:
        return transform.point(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def is_srgb(profile: bytes, mode: str) -> bool:
    """Whether `to_srgb` leaves the colours as they are, for a picture that had this mode before `flatten`."""
    return not (profile and _transform(profile, "L" if mode == "L" else "RGB"))


def white_of(values: NDArray[Any]) -> float | None:
    """Guess the value that stands for white. Returns `None` if the numbers are on no usual scale."""
    if values.dtype.kind == "b":
        return 1
    if values.dtype.kind == "u" and values.dtype.itemsize <= 2:
        return float(np.iinfo(values.dtype).max)
    low, high = float(values.min()), float(values.max())
    whites, slack = (_WHITES, _OVERSHOOT) if values.dtype.kind == "f" else (_WHITES[1:], 0)
    white = next((white for white in whites if high <= white * (1 + slack)), None)
    # Between 1.25 and 255 a negative value is an overshoot only if it is small beside the rest.
    return white if white and low >= -slack * max(high, 1) else None


def to_levels(values: NDArray[Any], white: float, black: float = 0) -> NDArray[np.uint8]:
    if values.dtype == np.uint8:
        return values
    scaled = (values.astype(np.float32) - black) * (255 / (white - black))
    levels: NDArray[np.uint8] = scaled.round().clip(0, 255).astype(np.uint8)
    return levels


def _deep_grey(image: Image.Image) -> Image.Image:
    values, tags = np.nan_to_num(np.asarray(image), posinf=0, neginf=0), getattr(image, "tag_v2", {})
    white = 4095 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else white_of(values)
    low, high = float(values.min()), float(values.max())
    levels = to_levels(values, white) if white else to_levels(values, max(high, low + 1e-6), low)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        levels = 255 - levels
    if isinstance(clear := image.info.get("transparency"), int):
        levels[values == clear] = 255
    return Image.fromarray(levels)


@functools.lru_cache(8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the conversion to sRGB. `None` for a bad profile or an sRGB one, whose pixels stay exact."""
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except (ImageCms.PyCMSError, OSError):
        return None
    colours = list(itertools.product(range(0, 256, 51), repeat=Image.getmodebands(mode)))
    chart = Image.frombytes(mode, (len(colours), 1), bytes(itertools.chain(*colours)))
    shift = np.asarray(transform.point(chart), int) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(shift).max() > 3 else None
