"""EXIF's eight orientations: which one a picture has, and how to undo it."""

from PIL import ExifTags, Image

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# By the signs of a video's display matrix, which takes (x, y) to (a x + c y, b x + d y).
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
    """From the metadata that has been read so far. No pixel is decoded."""
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own method decodes
    except Exception:  # viewers show a picture whose metadata is damaged
        return 1
    return tag if isinstance(tag, int) and tag in _UPRIGHT else 1


def orientation_of_matrix(a: int, b: int, c: int, d: int) -> int:
    """The nearest quarter turn, mirrored or not."""
    kept = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    first, second, third, fourth = ((entry > 0) - (entry < 0) for entry in kept)
    return _OF_MATRIX.get((first, second, third, fourth), 1)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image
