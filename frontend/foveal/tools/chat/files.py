"""Separate the files on a command line from the question, and turn each into a message part."""

import base64
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from foveal.errors import ChatError, quoted
from foveal.tools.suffixes import kind_by_suffix

_URL = re.compile(r"https?://\S+", re.IGNORECASE)
_PATH = re.compile(r"\S*/\S*|\S+\.[a-zA-Z]\w{1,4}")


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
    """Read a file, or wrap a URL. With an unknown suffix, a URL is an image and a file a document."""
    kind = _kind_of(name) or ("image" if _URL.fullmatch(name) else "document")
    if _URL.fullmatch(name):
        return Attachment(name, _part(kind, name))
    try:
        data = Path(os.path.expanduser(name)).read_bytes()
    except OSError as error:
        raise ChatError(f"cannot read {quoted(name, 300)}: {error.strerror}") from error
    return Attachment(name, _part(kind, f"data:;base64,{base64.b64encode(data).decode()}"))


def _part(kind: str, url: str) -> dict[str, Any]:
    if kind == "document":
        return {"type": "file", "file": {"file_data": url}}
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def _names_media(word: str) -> bool:
    path = os.path.expanduser(word)
    is_a_path = os.path.isfile(path) or (os.sep in word and os.path.exists(path))
    # Of documents only a PDF counts by its suffix alone, since "Node.js" is a word.
    is_named = _kind_of(word) not in (None, "document") or word.lower().endswith(".pdf")
    return bool(_URL.fullmatch(word) or is_a_path or is_named)


def _kind_of(name: str) -> str | None:
    try:
        return kind_by_suffix(urlsplit(name).path if _URL.fullmatch(name) else name)
    except ValueError:  # the server says what is wrong with the URL
        return None
