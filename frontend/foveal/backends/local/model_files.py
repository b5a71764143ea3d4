"""Keep one set of weights for a server's life, whatever happens to the model's folder.

The small files are kept in memory. The weights are held open, so renaming or deleting them has no effect, and
each engine loads from a folder of links to those descriptors. Writing into a file does have an effect, so an
engine is started only while the content is what the first engine had.
"""

import asyncio
import hashlib
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from foveal.errors import StartError
from foveal.models.hub import CODE_FILES, SMALL_FILES
from foveal_shared.disk_cache import cached_by_key
from foveal_shared.keys import digest, file_status
from foveal_shared.weights import weight_files

_SMALL_BYTES = 2**26  # a larger file is somebody's data, and no part of the model
_MOST_HASHERS = 4

Stamps = list[tuple[int, int, int]]


class WeightsChanged(Exception):
    pass


class ModelFiles:
    def __init__(self, folder: Path, trust_remote_code: bool, cores: int, is_hashed: bool = True) -> None:
        """Open the files, or raise `StartError`. Hashing, for `verify`, runs in the background."""
        self.folder = folder
        self.draft: ModelFiles | None = None  # a draft model's; they change no answer, so are not verified
        self._code = sorted(path.name for path in folder.glob(CODE_FILES)) if trust_remote_code else []
        small = [p for pattern in (*SMALL_FILES, *self._code) for p in folder.glob(pattern) if p.is_file()]
        with ExitStack() as stack:
            try:
                self._small = {p.name: p.read_bytes() for p in small if p.stat().st_size <= _SMALL_BYTES}
                self._weights = {
                    path.relative_to(folder): stack.enter_context(path.open("rb"))
                    for path in weight_files(folder)
                }
            except OSError as error:
                raise StartError(f"cannot read the weights in {error.filename}: {error.strerror}") from error
            except ValueError as error:
                raise StartError(str(error)) from error
            self._open = stack.pop_all()
        self._threads = ThreadPoolExecutor(min(cores, _MOST_HASHERS), "hash")
        stamps = self._stamps()
        self._first = self._hash() if is_hashed else []
        self._hashed = stamps, self._first  # the files' sizes and times, and their hashes then

    def close(self) -> None:
        self._open.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def verify(self) -> Stamps:
        """Raise `WeightsChanged` if they have. Give the result to `is_unchanged` once they are loaded."""
        has_failed = any(future.done() and future.exception() for future in self._hashed[1])
        if self._hashed[0] != (stamps := self._stamps()) or has_failed:
            self._hashed = stamps, self._hash()
        for name, first, now in zip(self._weights, self._first, self._hashed[1], strict=True):
            if await _result(first) != await _result(now):
                raise WeightsChanged(
                    f"{name} was overwritten while the server ran, and a server keeps one set of weights; "
                    "copy the first ones back over it, or restart the server"
                )
        return stamps

    def is_unchanged(self, stamps: Stamps) -> bool:
        return stamps == self._stamps()

    async def hashes(self) -> tuple[bytes, ...]:
        """Hash every file that decides what the model computes, in the order of the store's format."""
        config, *code = (hashlib.sha256(self._small[name]).digest() for name in ("config.json", *self._code))
        return (config, *[await _result(future) for future in self._first], *code)

    def link_into(self, view: Path) -> None:
        """Make a folder that has the model's files as they were at the start."""
        view.mkdir(parents=True)
        for name, data in self._small.items():
            (view / name).write_bytes(data)
        for path, file in self._weights.items():
            (view / path).parent.mkdir(parents=True, exist_ok=True)
            (view / path).symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")

    def _stamps(self) -> Stamps:
        stats = (os.fstat(file.fileno()) for file in self._weights.values())
        return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]

    def _hash(self) -> list[Future[bytes]]:
        return [self._threads.submit(_hash_of, file) for file in self._weights.values()]


async def _result(future: Future[bytes]) -> bytes:
    return await asyncio.shield(asyncio.wrap_future(future))


def _hash_of(file: BinaryIO) -> bytes:
    """Hash a file. That takes seconds, so the result is cached on disk. Closing the file stops it."""

    def read() -> bytes:
        sha256, offset = hashlib.sha256(), 0
        while chunk := os.pread(file.fileno(), 2**22, offset):
            sha256.update(chunk)
            offset += len(chunk)
        return sha256.digest()

    status = file_status(os.fstat(file.fileno()))
    return cached_by_key(bytes, digest(b"sha256", status), read) if status else read()
