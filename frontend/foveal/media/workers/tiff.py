"""List a TIFF's pages from its tags alone. This runs in the media workers."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import PREFIXES, ImageFileDirectory_v2

from foveal.media.content import FileData, Size, open_bytes
from foveal.media.item import MediaError, check_pages
from foveal.media.workers.kinds import start_of

_NOT_A_PAGE = 0b101  # the bits of a thumbnail or a pyramid's level, and of a mask
_SQUARE_WITHIN, _MOST_STRETCH = 0.05, 8


def is_tiff(data: FileData) -> bool:
    return start_of(data, 4) in PREFIXES


def pages(data: FileData) -> Iterator[tuple[int, ImageFileDirectory_v2]]:
    """Yield each page's number among the file's pictures, with its tags. A damaged page has no tags.

    The file is read only as far as the caller goes. If no picture is marked as a page, the first counts.
    """
    has_pages = False
    for number, tags in enumerate(_directories(data)):
        check_pages(number + 1)
        if not tags.get(Tag.NewSubfileType, 0) & _NOT_A_PAGE:
            has_pages = True
            yield number, tags
    if not has_pages:
        yield from enumerate(islice(_directories(data), 1))


def page(data: FileData, index: int) -> tuple[int, ImageFileDirectory_v2]:
    if found := next(islice(pages(data), index, None), None):
        return found
    raise MediaError("is a damaged image: it lists no picture")


def size_of(tags: ImageFileDirectory_v2) -> Size | None:
    """A page's size as it is displayed: upright, and with square pixels. A fax's are twice as tall."""
    width, height = tags.get(Tag.ImageWidth), tags.get(Tag.ImageLength)
    if not (isinstance(width, int) and isinstance(height, int)):
        return None
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        tall = float(tags[Tag.XResolution]) / float(tags[Tag.YResolution])
        if 1 + _SQUARE_WITHIN < max(tall, 1 / tall) <= _MOST_STRETCH and tall > 0:
            width, height = round(width * max(1 / tall, 1)), round(height * max(tall, 1))
    return Size(width, height) if tags.get(Tag.Orientation) in (5, 6, 7, 8) else Size(height, width)


def is_whole(data: FileData) -> bool:
    """Whether each page has a size, and pixels that end within the file."""
    with open_bytes(data) as file, suppress(Exception):  # a damaged tag can be of any type
        length, found = file.seek(0, os.SEEK_END), [tags for _, tags in pages(data)]
        ends = (
            (tags.get(Tag.StripOffsets) or tags[Tag.TileOffsets])[-1]
            + (tags.get(Tag.StripByteCounts) or tags[Tag.TileByteCounts])[-1]
            for tags in found
        )
        return max(ends) <= length and all(map(size_of, found))
    return False


def _directories(data: FileData) -> Iterator[ImageFileDirectory_v2]:
    with open_bytes(data) as file:
        start = file.read(16)
        header, seen = start if start[2] == ord("+") else start[:8], {0}  # BigTIFF's is longer
        place = ImageFileDirectory_v2(header).next
        while place and place not in seen:
            seen.add(place)
            file.seek(place)
            (tags := ImageFileDirectory_v2(header)).load(file)
            yield tags
            place = tags.next
