"""Read an image's size, or its pixels as a person would see them. This runs in the media workers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import pillow_heif
from msgspec.structs import astuple
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from pillow_jxl import JpegXLImagePlugin

from foveal.media.colours import ColourSpace
from foveal.media.content import Animation, Document, FileData, Raster, Size, open_bytes
from foveal.media.display import flatten, is_srgb, read_orientation, to_srgb, upright
from foveal.media.item import MAX_PIXELS, MediaError, check_pixels
from foveal.media.workers import cut_jpeg, headers, rare_images, tiff
from foveal.media.workers.kinds import describe, start_of

# Only these are allowed, since some of Pillow's other readers start programs, such as Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "JXL", "GIF", "BMP", "TIFF", "JPEG2000", "PPM", "ICO")
ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # the other formats' further pictures are pages or previews

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
JpegXLImagePlugin.DECODE_THREADS = 0  # the media workers run side by side, and beside the engine


class NotAnImage(MediaError):
    """No reader knows these bytes."""


def probe(data: FileData) -> Size | Animation | Document:
    """Read the size from the header. Only JPEG XL and the `rare_images` are decoded for that."""
    if tiff.is_tiff(data):
        with _explained(data):
            sizes = [tiff.size_of(tags) for _, tags in tiff.pages(data)]
        if len(sizes) > 1:
            return Document("image", tuple(astuple(size) if size else None for size in sizes))
    with _page(data, 0) as (image, stretched):
        sideways = _orientation(image, data) >= 5
        size = stretched or (Size(image.width, image.height) if sideways else Size(image.height, image.width))
        has_more = image.format in (*ANIMATED, "HEIF") and getattr(image, "is_animated", False)
        return Animation(size) if has_more else size


def is_plain(data: FileData) -> bool:
    """Whether it is a whole JPEG or PNG for which a mere conversion to RGB gives the same as `decode`."""
    with _page(data, 0) as (image, _):
        is_8_bits = image.mode in ("1", "L", "P", "RGB") and not image.has_transparency_data
        return (
            (image.format == "PNG" or (image.format in ("JPEG", "MPO") and not _is_cut_off(image)))
            and is_8_bits
            and _orientation(image, data) == 1
            and colour_space(image, data) is None
            and is_srgb(image.info.get("icc_profile") or b"", image.mode)
        )


def decode(data: FileData | Raster, page: int = 0) -> NDArray[np.uint8]:
    """Decode to upright sRGB of `[height, width, 3]`. An animation gives its first frame."""
    if isinstance(data, Raster):
        image = Image.frombytes(data.mode, (data.width, data.height), data.pixels)
        return np.array(upright(to_srgb(image, data.profile), data.orientation))
    with _page(data, page) as (image, stretched):
        if image.format in ("JPEG", "MPO") and _is_cut_off(image):
            image = cut_jpeg.decode(start_of(data, -1))
        return shown(image, _orientation(image, data), colour_space(image, data), stretched)


def shown(
    image: Image.Image, orientation: int, space: ColourSpace | None = None, size: Size | None = None
) -> NDArray[np.uint8]:
    """`space` takes the place of the image's profile. `size` is that of the result, with square pixels."""
    profile = b"" if space else image.info.get("icc_profile") or b""
    image = upright(to_srgb(flatten(space.to_srgb(image) if space else image), profile), orientation)
    return np.array(image.resize((size.width, size.height), Image.Resampling.BICUBIC) if size else image)


@contextmanager
def opened(data: FileData, number: int = 0) -> Iterator[Image.Image]:
    """Open the file at its picture of this number. What goes wrong in the block is blamed on the file."""
    with _explained(data), ExitStack() as stack:
        if stored := headers.jxl_size(data):
            check_pixels(stored.width, stored.height)
        image: Image.Image | None = None
        try:
            image = stack.enter_context(Image.open(stack.enter_context(open_bytes(data)), formats=_FORMATS))
            if number:
                image.seek(number)
        except (UnidentifiedImageError, SyntaxError, RuntimeError):
            image = rare_images.decode(data, number)
            if image is None:
                raise
        check_pixels(image.width, image.height)
        yield image


@contextmanager
def _page(data: FileData, index: int) -> Iterator[tuple[Image.Image, Size | None]]:
    """Open a TIFF's page, with the size that it is displayed at, or else the file's one picture."""
    number, size = 0, None
    if tiff.is_tiff(data):
        with _explained(data):
            number, tags = tiff.page(data, index)
            if size := tiff.size_of(tags):
                check_pixels(size.width, size.height)
    with opened(data, number) as image:
        yield image, size


@contextmanager
def _explained(data: FileData) -> Iterator[None]:
    try:
        yield
    except MediaError:
        raise
    except UnidentifiedImageError as error:
        kind = describe(data) or "not an image in a format that can be read"
        if tiff.is_tiff(data) and tiff.is_whole(data):
            kind = "a TIFF whose kind of samples or compression cannot be read"
        raise NotAnImage(f"is {kind}; send one of {', '.join(_FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise MediaError(f"is above the limit of {MAX_PIXELS} pixels") from error
    except Exception as error:  # Pillow's readers raise many kinds on damaged bytes
        raise MediaError(f"is a damaged image: {error}") from error


def _is_cut_off(jpeg: Image.Image) -> bool:
    try:
        jpeg.load()
    except OSError as error:
        if "truncated" not in str(error):
            raise
        return True
    return False


def _orientation(image: Image.Image, data: FileData) -> int:
    if image.format == "PNG" and "exif" not in image.info and (exif := headers.png_chunk(data, b"eXIf")):
        image.info["exif"] = exif
    is_turned = isinstance(image, JpegXLImagePlugin.JXLImageFile) and not image.jpeg  # by its decoder
    return 1 if is_turned else read_orientation(image)


def colour_space(image: Image.Image, data: FileData) -> ColourSpace | None:
    """The colour space that the file names by number, unless that is like sRGB."""
    space = None
    if nclx := image.info.get("nclx_profile"):
        space = ColourSpace(nclx["color_primaries"], nclx["transfer_characteristics"])
    elif image.format in ("PNG", "AVIF"):
        space = (headers.png_colours if image.format == "PNG" else headers.avif_colours)(data)
    space = space or headers.profile_colours(image.info.get("icc_profile") or b"")
    return None if space is None or space.is_like_srgb else space
