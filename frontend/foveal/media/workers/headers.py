"""Read what Pillow and PyAV do not tell of a file's header. This runs in the media workers."""

import os
import re
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress

from foveal.media.colours import ColourSpace
from foveal.media.content import FileData, Size, open_bytes
from foveal.media.workers.kinds import start_of

_HEAD_BYTES, _INDEX_BYTES = 2**16, 2**24
_APERTURE = re.compile(rb"\0\0\0\x28clap(.{32})", re.DOTALL)
_AVIF_COLOURS = re.compile(rb"\0\0\0\x13colrnclx\0(.)\0(.)", re.DOTALL)
_PROFILE_COLOURS = re.compile(rb"cicp\0\0\0\0(.)([\x10\x12])", re.DOTALL)
_JXL_START, _JXL_BOXES = b"\xff\x0a", b"\0\0\0\x0cJXL "
_JXL_RATIOS = (None, (1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


def png_chunk(data: FileData, name: bytes) -> bytes | None:
    """Find a chunk. Pillow would find one that follows the pixels only by decoding them."""
    with open_bytes(data) as file:
        file.seek(8)
        while len(head := file.read(8)) == 8:
            length = int.from_bytes(head[:4])
            if head[4:] == name:
                return file.read(length)
            file.seek(length + 4, os.SEEK_CUR)
    return None


def png_colours(data: FileData) -> ColourSpace | None:
    chunk = png_chunk(data, b"cICP")
    return ColourSpace(*chunk[:2]) if chunk and len(chunk) == 4 else None


def avif_colours(data: FileData) -> ColourSpace | None:
    """The first that the file states, which is its main picture's."""
    found = _AVIF_COLOURS.search(start_of(data, _HEAD_BYTES))
    return ColourSpace(ord(found[1]), ord(found[2])) if found else None


def profile_colours(profile: bytes) -> ColourSpace | None:
    """The HDR colour space that an ICC profile names. Its curves alone would darken the picture."""
    found = _PROFILE_COLOURS.search(profile)
    return ColourSpace(ord(found[1]), ord(found[2])) if found else None


def jxl_size(data: FileData) -> Size | None:
    """The stored size of a JPEG XL, or `None` for another file. Its decoder would first make the pixels."""
    if start_of(data, 8) == _JXL_BOXES:
        stream = b"".join(
            body[4 * (name == b"jxlp") :] for name, body in _boxes(data, (b"jxlc", b"jxlp"), 20)
        )
    elif not (stream := start_of(data, 16)).startswith(_JXL_START):
        return None
    bits = int.from_bytes(stream[2:16], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 2**count)
        return int(value)

    def side() -> int:
        return 8 * (take(5) + 1) if is_small else take((9, 13, 18, 30)[take(2)]) + 1

    is_small = take(1)
    height, ratio = side(), _JXL_RATIOS[take(3)]
    return Size(height, height * ratio[0] // ratio[1] if ratio else side())


def clean_aperture(data: FileData, width: int, height: int) -> tuple[int, int, int, int] | None:
    """The box to which an MP4 or a MOV crops its first track's frames of this size."""
    for _, body in _boxes(data, (b"moov",), _INDEX_BYTES):
        if found := _APERTURE.search(body):
            numbers = struct.unpack(">8i", found[1])
            wide, high, right, down = (a / (b or 1) for a, b in zip(numbers[::2], numbers[1::2], strict=True))
            left, top = round((width - wide) / 2 + right), round((height - high) / 2 + down)
            if 0 <= left < left + round(wide) <= width and 0 <= top < top + round(high) <= height:
                return left, top, left + round(wide), top + round(high)
    return None


def _boxes(data: FileData, names: Collection[bytes], most_bytes: int) -> Iterator[tuple[bytes, bytes]]:
    """The name and the first bytes of each such box at the top of an ISO media file."""
    with open_bytes(data) as file, suppress(OSError, OverflowError, ValueError):
        while len(head := file.read(8)) == 8:
            start, length = file.tell() - 8, int.from_bytes(head[:4])
            length = int.from_bytes(file.read(8)) if length == 1 else length or 2**62
            if head[4:] in names:
                yield head[4:], file.read(max(min(start + length - file.tell(), most_bytes), 0))
            file.seek(start + max(length, 8))
