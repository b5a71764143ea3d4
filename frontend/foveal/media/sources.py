"""From a media URL to its bytes."""

import base64
import binascii
import re
from urllib.parse import unquote_to_bytes

from foveal.errors import quoted
from foveal.media.item import MediaError

_DATA_URL = re.compile(r"\s*data:([^,]*),", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def read_url(url: str) -> bytes:
    """The declared media type is not read: content decides what a file is."""
    header = _DATA_URL.match(url)
    if header is None:
        raise MediaError(f"must be a data URL such as data:image/jpeg;base64,..., but is {quoted(url, 40)}")
    payload = url[header.end() :]
    if "base64" not in (parameter.strip().lower() for parameter in header[1].split(";")):
        return unquote_to_bytes(payload)
    try:
        return base64.b64decode(payload, validate=True)
    except ValueError:
        return _read_untidy_base64(payload)


def _read_untidy_base64(payload: str) -> bytes:
    """Wrapped lines, percent escapes, the URL-safe alphabet and missing padding."""
    text = unquote_to_bytes(payload).translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except binascii.Error as error:
        raise MediaError(f"is not valid base64: {error}") from error
