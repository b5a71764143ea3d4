"""Keep a model's packed weights on disk, so that a later start maps them and reads none of the originals.

Loading is deterministic, so a file is the list of all that one load packed, in order. Its name covers
whatever decides that list. It holds the tensors, then their index, then the index's offset and a checksum.
"""

import contextlib
import logging
import mmap
import os
import shutil
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from foveal_engine.kernels.packing import Packed
from foveal_engine.kernels.pages import HugePages
from foveal_shared.disk_cache import cache_folder

logger = logging.getLogger(__name__)

_DEFAULT_GB = 32
_SPARE_BYTES = 4 * 2**30  # of the disk, which are left to others
_BLOCK_BYTES = 4 * 2**20  # writes of whole huge pages let the kernel map them as such
_LINE_BYTES = 64
_FOOTER = struct.Struct("<QQ")


class _Place(NamedTuple):
    offset: int
    dtype: str
    shape: tuple[int, ...]


_Index = list[tuple[dict[str, int], dict[str, _Place]]]


class PackedCache:
    """Gives out the entries of the file for `key`, or collects new ones. Without a key it has no file."""

    def __init__(self, key: bytes | None = None) -> None:
        self._path = cache_folder() / "weights" / key.hex() if key and _most_bytes() else None
        self._pages = HugePages()
        self._made: list[Packed] = []
        self._found: Iterator[Packed] | None = None
        self.mapped_bytes = 0
        if self._path:
            with contextlib.suppress(OSError, ValueError):  # absent or damaged
                self._found, self.mapped_bytes = _read(self._path)

    def kept(self, make: Callable[[], Packed]) -> Packed:
        """The next entry. Its tensors are contiguous, and must not be written to."""
        if self._found is not None:
            return next(self._found)
        facts, tensors = make()
        packed = Packed(facts, {name: self._pages.copy_of(tensor) for name, tensor in tensors.items()})
        if self._path:
            self._made.append(packed)
        return packed

    def save(self) -> bool:
        """Write what was collected, if there is room. Returns whether it is now on disk."""
        made, self._made = self._made, []
        if not (self._path and made):
            return False
        size = sum(tensor.nbytes for packed in made for tensor in packed.tensors.values())
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            _make_room(self._path.parent, size)
            _write(self._path, _pieces(made))
        except FileExistsError:  # another engine was quicker
            pass
        except OSError as error:
            logger.info("the packed weights are not kept on disk, so every start packs them: %s", error)
            return False
        return True


def _most_bytes() -> float:
    stated = os.environ.get("FOVEAL_WEIGHT_CACHE_GB") or str(_DEFAULT_GB)
    with contextlib.suppress(ValueError):
        if float(stated) >= 0:
            return float(stated) * 2**30
    raise ValueError(f"FOVEAL_WEIGHT_CACHE_GB is {stated!r}, but must be a number from 0 on")


def _make_room(folder: Path, size: int) -> None:
    """Delete the files that were used longest ago. An engine that has one mapped keeps it."""
    files = sorted((stat.st_mtime, stat.st_size, path) for path in folder.iterdir() if (stat := path.stat()))
    held = sum(length for _, length, _ in files)
    if size > (room := min(_most_bytes(), held + shutil.disk_usage(folder).free - _SPARE_BYTES)):
        raise OSError(f"they take {size / 2**30:.1f} GiB, beyond the disk's room or FOVEAL_WEIGHT_CACHE_GB")
    for _, length, path in files:
        if held + size > room:
            path.unlink(missing_ok=True)
            held -= length


def _pieces(entries: Sequence[Packed]) -> Iterator[memoryview]:
    """The file's bytes. Each piece but the footer is a whole number of lines."""
    index: _Index = []
    offset = checksum = 0

    def in_lines(data: memoryview) -> Iterator[memoryview]:
        nonlocal offset, checksum
        whole = len(data) - len(data) % _LINE_BYTES
        for piece in data[:whole], memoryview(bytes(data[whole:]) + bytes(-len(data) % _LINE_BYTES)):
            offset, checksum = offset + len(piece), checksum + _sum(piece)
            yield piece

    for packed in entries:
        places = {}
        for name, tensor in packed.tensors.items():
            places[name] = _Place(offset, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
            yield from in_lines(tensor.flatten().view(torch.uint8).numpy().data)
        index.append((packed.facts, places))
    start, text = offset, msgspec.json.encode(index)
    yield from in_lines(memoryview(text + b" " * (-len(text) % _LINE_BYTES)))
    yield memoryview(_FOOTER.pack(start, checksum % 2**64))


def _write(path: Path, pieces: Iterator[memoryview]) -> None:
    """The file gets its name once it is whole, so a process that is killed leaves nothing behind."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, folder := os.open(path.parent, os.O_DIRECTORY))
        file = stack.enter_context(open(os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o600), "wb"))
        block = bytearray()
        for piece in pieces:
            while piece:
                room = _BLOCK_BYTES - len(block)
                block += piece[:room]
                piece = piece[room:]
                if len(block) == _BLOCK_BYTES:
                    file.write(block)
                    block.clear()
        file.write(block)
        file.flush()
        os.link(f"/proc/self/fd/{file.fileno()}", path.name, dst_dir_fd=folder)


def _read(path: Path) -> tuple[Iterator[Packed], int]:
    """Map a file and check all of it. Raises `ValueError` if it is damaged."""
    with path.open("rb") as file:
        if (stat := os.fstat(file.fileno())).st_uid != os.getuid() or stat.st_mode & 0o022:
            raise PermissionError(f"others can write to {path}")
        # torch wants a writable buffer. Nothing is written, so all pages stay shared with other engines.
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    with contextlib.suppress(OSError):  # a system without huge pages, or a cache that is read-only
        memory.madvise(mmap.MADV_HUGEPAGE)
        path.touch()
    data, end = memoryview(memory), len(memory) - _FOOTER.size
    if end < 0 or end % _LINE_BYTES:
        raise ValueError(f"{path} is cut")
    start, checksum = _FOOTER.unpack(data[end:])
    if _sum(data[:end]) != checksum:
        raise ValueError(f"{path} is damaged")
    index = msgspec.json.decode(data[start:end], type=_Index)
    memory.madvise(mmap.MADV_DONTNEED)  # most rows of an embedding table are never read again
    whole = torch.frombuffer(memory, dtype=torch.uint8)

    def tensor(place: _Place) -> Tensor:
        dtype, shape = getattr(torch, place.dtype), torch.Size(place.shape)
        return whole[place.offset : place.offset + shape.numel() * dtype.itemsize].view(dtype).view(shape)

    entries = (Packed(facts, {name: tensor(at) for name, at in places.items()}) for facts, places in index)
    return entries, len(memory)


def _sum(data: memoryview) -> int:
    """A checksum that runs at the memory's rate."""
    return int(np.frombuffer(data, np.uint64).sum())
