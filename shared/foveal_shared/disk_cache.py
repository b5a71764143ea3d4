"""Keep what is slow to learn about a checkpoint, such as what transformers reads, for later starts."""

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

_READERS = ("transformers", "tokenizers", "torchvision")


def cache_folder() -> Path:
    """It may be absent, and may be deleted at any time."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FOVEAL_CACHE_DIR") or os.path.join(base, "foveal"))


def cached_by_files(kind: type[T], files: Iterable[Path], read: Callable[[], T]) -> T:
    """What `read` gives, now or earlier. `files` are all that decide it: its inputs, and its own code."""
    versions = [importlib.metadata.version(name).encode() for name in _READERS]
    return cached_by_key(kind, digest(*versions, *map(_fingerprint, files)), read)


def cached_by_key(kind: type[T], key: bytes, read: Callable[[], T]) -> T:
    """The value is always decoded from its stored form, so the first start gets what later ones get."""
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
