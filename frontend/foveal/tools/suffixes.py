"""Guess from a file's name what to send it as. The server checks what it is."""

import mimetypes
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # it brings NumPy, which `foveal chat` does not need
    from foveal.media.item import Kind

_KINDS: dict[str, "Kind"] = {"image": "image", "video": "video", "audio": "audio", "text": "document"}
# Suffixes that `mimetypes` does not know on some systems.
_SUFFIXES: dict["Kind", tuple[str, ...]] = {
    "image": (".avif", ".heic", ".heif", ".jp2", ".jxl", ".webp"),
    "video": (".flv", ".m2ts", ".m4v", ".mkv", ".mts", ".mxf", ".ogv", ".ts", ".wmv"),
    "audio": (".amr", ".caf", ".flac", ".m4a", ".ogg", ".wma", ".ac3", ".eac3", ".opus"),
    "document": (".json", ".log", ".md", ".pdf", ".rst", ".toml", ".xml", ".yaml", ".yml"),
}


def kind_by_suffix(name: str) -> "Kind | None":
    suffix = os.path.splitext(name)[1].lower()
    listed = next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None)
    return listed or _KINDS.get((mimetypes.guess_type(f"file{suffix}")[0] or "").partition("/")[0])
