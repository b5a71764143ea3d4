"""From a `data:` URL to its bytes. The declared type is not trusted: content decides what a file is."""

import re
from urllib.parse import unquote_to_bytes

import pybase64

from foveal.media.item import MAX_UNITS, MediaError, in_frame

_HEADER = re.compile(r"\s*data:([^,]*),", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_MAX_FRAMES = 4 * MAX_UNITS


def read_data_url(url: str, may_be_frames: bool = False) -> bytes | list[bytes]:
    """A list for `data:video/jpeg;base64,F1,F2,...`."""
    header = _HEADER.match(url)
    if header is None:
        raise MediaError("is a data URL without the comma that ends its header")
    kind, *parameters = (parameter.strip().lower() for parameter in header[1].split(";"))
    payload = url[header.end() :]
    if "base64" not in (kind, *parameters):
        return unquote_to_bytes(payload.encode(errors="replace"))
    if not (may_be_frames and (kind == "video/jpeg" or "," in payload)):
        return _read_base64(payload)
    if (count := payload.count(",") + 1) > _MAX_FRAMES:
        raise MediaError(f"has {count} frames, above the limit of {_MAX_FRAMES}")
    frames = []
    for number, text in enumerate(payload.rstrip(", \r\n").split(",")):
        with in_frame(number):
            frames.append(_read_base64(text))
    return frames


def _read_base64(payload: str) -> bytes:
    try:
        return pybase64.b64decode(payload, validate=True)
    except ValueError:
        return _read_untidy_base64(payload)


def _read_untidy_base64(payload: str) -> bytes:
    """Wrapped lines, percent escapes, the URL-safe alphabet and missing padding."""
    try:
        text = unquote_to_bytes(payload).translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return pybase64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError as error:
        raise MediaError(f"is not valid base64: {error}") from error
