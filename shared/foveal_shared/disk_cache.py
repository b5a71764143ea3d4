"""A disk cache for what is slow to derive from a checkpoint, so that later starts are fast."""

import contextlib
import hashlib
import importlib.metadata
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from foveal_shared.keys import digest

T = TypeVar("T")

_LIBRARIES = ("transformers", "tokenizers", "torchvision")


def cache_folder() -> Path:
    """The cache's folder. It may not exist, and may be deleted at any time."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FOVEAL_CACHE_DIR") or os.path.join(base, "foveal"))


def cached_by_files(kind: type[T], files: Iterable[Path], read: Callable[[], T], *keys: bytes) -> T:
    """Return `read()`, cached until a file or a key changes. They must cover its inputs and its code."""
    versions = [importlib.metadata.version(name).encode() for name in _LIBRARIES]
    return cached_by_key(kind, digest(*versions, *map(_fingerprint, files), *keys), read)


def cached_by_key(kind: type[T], key: bytes, read: Callable[[], T]) -> T:
    """Return `read()`, cached under `key`. A miss decodes the stored bytes too, so it equals a later hit."""
    path = cache_folder() / f"{key.hex()}.msgpack"
    with contextlib.suppress(OSError, ValueError):  # absent or damaged
        return msgspec.msgpack.decode(path.read_bytes(), type=kind)
    data = msgspec.msgpack.encode(read())
    with contextlib.suppress(OSError):  # a folder that cannot be written only costs time
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (whole := Path(scratch, path.name)).write_bytes(data)
            whole.replace(path)
    return msgspec.msgpack.decode(data, type=kind)


def _fingerprint(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest()
    except OSError:  # `read` reports it, if it needs the file
        return b""
