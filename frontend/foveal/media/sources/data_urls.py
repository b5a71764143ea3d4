"""Read a `data:` URL. Its declared type is not trusted: the content decides what a file is.

The text is read in chunks, since one call over a large URL would hold the GIL, and so stall every stream.
"""

import io
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

import pybase64
from msgspec import Struct

from foveal.media.item import MAX_UNITS, MediaError, in_frame

_HEADER = re.compile(r"\s*data:([^,]{0,65536}),", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_TRAILING = ", \r\n"
MAX_FRAMES = 4 * MAX_UNITS
_CHUNK = 2**18  # characters, in whole groups of four


class Base64(Struct, frozen=True):
    """A file in a field that has only base64, without a data URL's header."""

    text: str


def read_data_url(url: str, may_be_frames: bool = False) -> bytes | list[bytes]:
    """Return the bytes, or a list of frames for `data:video/jpeg;base64,F1,F2,...`."""
    header = _HEADER.match(url)
    if header is None:
        raise MediaError("is a data URL without the comma that ends its header")
    kind, *parameters = (parameter.strip().lower() for parameter in header[1].split(";"))
    start, end = header.end(), len(url)
    if "base64" not in (kind, *parameters):
        return _joined(unquote_to_bytes(chunk.encode(errors="replace")) for chunk in _chunks(url, start, end))
    if not (may_be_frames and (kind == "video/jpeg" or url.find(",", start) >= 0)):
        return read_base64(url, start, end)
    if (count := sum(chunk.count(",") for chunk in _chunks(url, start, end)) + 1) > MAX_FRAMES:
        raise MediaError(f"has {count} frames, above the limit of {MAX_FRAMES}")
    while end > start and url[end - 1] in _TRAILING:
        tail = url[max(start, end - _CHUNK) : end]
        end -= len(tail) - len(tail.rstrip(_TRAILING))
    frames: list[bytes] = []
    while start <= end:
        stop = end if (comma := url.find(",", start, end)) < 0 else comma
        with in_frame(len(frames)):
            frames.append(read_base64(url, start, stop))
        start = stop + 1
    return frames


def read_base64(text: str, start: int, end: int) -> bytes:
    try:
        return _joined(pybase64.b64decode(chunk, validate=True) for chunk in _chunks(text, start, end))
    except ValueError:
        return _joined(_decode_untidy(_chunks(text, start, end)))


def _decode_untidy(chunks: Iterable[str]) -> Iterator[bytes]:
    """Decode base64 that has line breaks, percent escapes, the URL-safe alphabet or no padding."""
    rest = b""
    try:
        for chunk in chunks:
            text = rest + unquote_to_bytes(chunk).translate(_URL_SAFE, b" \t\r\n")
            whole = len(text.rstrip(b"=")) // 4 * 4
            yield pybase64.b64decode(text[:whole], validate=True)
            rest = text[whole : whole + 4]
        rest = rest.rstrip(b"=")
        yield pybase64.b64decode(rest + b"=" * (-len(rest) % 4), validate=True)
    except ValueError as error:
        raise MediaError(f"is not valid base64: {error}") from error


def _chunks(text: str, start: int, end: int) -> Iterator[str]:
    """Split the text into chunks, none of which ends inside a percent escape."""
    while start < end:
        stop = min(start + _CHUNK, end)
        if stop < end and (escape := text.find("%", stop - 2, stop)) >= 0:
            stop = escape
        yield text[start:stop]
        start = stop


def _joined(chunks: Iterable[bytes]) -> bytes:
    """Join the chunks as they come. `bytes.join` would hold the data twice."""
    data = io.BytesIO()
    data.writelines(chunks)
    return data.getvalue()
