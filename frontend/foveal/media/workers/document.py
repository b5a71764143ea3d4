"""Tell a PDF, a plain text and a scan apart, and read a text file. This runs in the media workers."""

import io
import json
import re
from collections.abc import Iterator

from msgspec.structs import astuple

from foveal.media.content import Animation, Document, FileData, Size, open_bytes
from foveal.media.item import MediaError
from foveal.media.workers import image, pdf
from foveal.media.workers.jobs import ReadText
from foveal.media.workers.kinds import describe, start_of

_SNIFFED_CHARACTERS = 4096
_BINARY = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")
_PDF = re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-")  # a simple one is all text
_WANTED = "send a PDF, a TIFF or plain text in UTF-8"


def probe(data: FileData) -> Document:
    """Read the header of a file that was sent as a document. Any image is one of a single page."""
    if not _PDF.match(start_of(data)) and _is_text(data):
        return Document("text", ())
    try:
        header = probe_image(data)
    except image.NotAnImage as error:
        raise MediaError(f"is {describe(data) or 'in an unknown format or encoding'}; {_WANTED}") from error
    if isinstance(header, Document):
        return header
    if isinstance(header, Animation):
        return Document("image", (astuple(header.size),), header.warning)
    return Document("image", (astuple(header),))


def probe_image(data: FileData) -> Size | Animation | Document:
    """Read the header of a file that was sent as an image."""
    try:
        return image.probe(data)
    except image.NotAnImage:
        if b"%PDF-" not in start_of(data):  # viewers pass over what a mailer or a script put before it
            raise
    return pdf.probe(data)


def read_texts(job: ReadText, data: FileData) -> Iterator[str]:
    """Read each page's text layer, or the whole of a text file. Each is cut to the job's length."""
    if job.pages is not None:
        yield from (text[: job.most_characters] for text in pdf.read_texts(data, job.pages))
        return
    try:
        yield _read(data, job.most_characters)
    except UnicodeError as error:
        raise MediaError(f"is text in an unknown encoding; {_WANTED}") from error


def _is_text(data: FileData) -> bool:
    try:
        return bool(text := _read(data, _SNIFFED_CHARACTERS)) and not _BINARY.search(text)
    except UnicodeError:
        return False


def _read(data: FileData, characters: int) -> str:
    # With only three bytes, `detect_encoding` reads just the byte order mark, and never guesses UTF-16.
    with io.TextIOWrapper(open_bytes(data), json.detect_encoding(start_of(data, 3))) as file:
        return file.read(characters)
