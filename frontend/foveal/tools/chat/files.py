"""Separate the files on a command line from the question, and turn each into a message part."""

import base64
import mimetypes
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from foveal.errors import ChatError, quoted

_URL = re.compile(r"https?://\S+", re.IGNORECASE)
_PATH = re.compile(r"\S*/\S*|\S+\.[a-zA-Z]\w{1,4}")
_KINDS = ("image", "video", "audio")
# Suffixes that `mimetypes` does not know on some systems.
_SUFFIXES = {
    "image": (".avif", ".heic", ".heif", ".jp2", ".webp"),
    "video": (".flv", ".m2ts", ".m4v", ".mkv", ".mxf", ".ogv", ".ts", ".wmv"),
    "audio": (".amr", ".caf", ".flac", ".m4a", ".ogg", ".wma"),
}


@dataclass(frozen=True)
class Attachment:
    name: str
    part: dict[str, Any]


def split_arguments(words: Sequence[str]) -> tuple[list[Attachment], str]:
    """Return the files and the question. A mistyped path is an error, or the model would invent an answer."""
    attachments, asked = [], list[str]()
    for place, word in enumerate(words):
        is_last = place == len(words) - 1
        if is_last and " " in word:  # a question may end with a file's name
            is_media = os.path.isfile(os.path.expanduser(word))
        else:
            is_media = _names_media(word) or (not (asked or is_last) and bool(_PATH.fullmatch(word)))
        if is_media:
            attachments.append(attach(word))
        else:
            asked.append(word)
    return attachments, " ".join(asked)


def attach(name: str) -> Attachment:
    """Read a file, or wrap a URL. An unknown type is sent as an image, and the server checks it."""
    field = f"{_kind_of(name) or 'image'}_url"
    if _URL.fullmatch(name):
        return Attachment(name, {"type": field, field: {"url": name}})
    try:
        data = Path(os.path.expanduser(name)).read_bytes()
    except OSError as error:
        raise ChatError(f"cannot read {quoted(name, 300)}: {error.strerror}") from error
    url = f"data:;base64,{base64.b64encode(data).decode()}"
    return Attachment(name, {"type": field, field: {"url": url}})


def _names_media(word: str) -> bool:
    path = os.path.expanduser(word)
    is_a_path = os.path.isfile(path) or (os.sep in word and os.path.exists(path))
    return bool(_URL.fullmatch(word) or is_a_path or _kind_of(word))


def _kind_of(name: str) -> str | None:
    try:
        suffix = os.path.splitext(urlsplit(name).path if _URL.fullmatch(name) else name)[1].lower()
    except ValueError:  # the server says what is wrong with the URL
        return None
    listed = next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None)
    guessed = (mimetypes.guess_type(f"file{suffix}")[0] or "").partition("/")[0]
    return listed or (guessed if guessed in _KINDS else None)
