"""Tell what a file is from its first bytes, for the error when it is not what it was sent as."""

import re

from foveal.media.content import FileData, open_bytes

_SIGNATURES = {
    rb"%PDF": "a PDF",
    rb"(<\?xml.*?)?(<!doctype svg|<svg)": "an SVG",
    rb"(<\?xml.*?|<!--.*?)?<(!doctype html|html|head|body)": "an HTML page",
    rb"<\?xml": "an XML document",
    rb'[{\[]\s*["{]': "JSON",
    rb"PK\x03\x04.*(\[Content_Types\]|_rels/|docProps/|vnd\.oasis)|\xd0\xcf\x11\xe0": "an Office document",
    rb"PK\x03\x04": "a ZIP archive",
    rb"#EXTM3U|ffconcat": "a playlist",
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|....ftyp(avi|hei|mif)": "a damaged image",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "a damaged image",
    rb"RIFF....WAVE|ID3|fLaC|....ftypM4A": "a sound file",
    rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ": "a video",
}


def describe(data: FileData) -> str | None:
    if not (start := start_of(data)):
        return "empty"
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    flags = re.IGNORECASE | re.DOTALL
    return next((name for pattern, name in _SIGNATURES.items() if re.match(pattern, start, flags)), None)


def start_of(data: FileData, size: int = 1024) -> bytes:
    with open_bytes(data) as file:
        return file.read(size)
