"""A store in a folder: one file an entry, whose modification time is that of its last use.

Processes share the bound through a ledger, a file that holds a count of bytes. Room is booked there before
it is taken, so the count can only err upwards. At the bound, a walk over the entries puts it right.
"""

import contextlib
import fcntl
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from foveal_shared.store.entry import Body
from foveal_shared.store.medium import OnUnfinished, Refused

_PAGE_BYTES = 4096  # a file takes whole ones
_KEPT_SHARE = 0.9  # of the bound, after an eviction; so walks are rare
_LOCK_SECONDS = 2
# Nothing of another name is counted or deleted: the folder may hold other things too.
_ENTRY, _DRAFT = re.compile(r"[0-9a-f]{64}"), re.compile(r"[0-9a-f]{32}\.draft")


class Folder:
    def __init__(self, root: str, most_bytes: int, on_unfinished: OnUnfinished) -> None:
        self._root, self._most_bytes, self._on_unfinished = Path(root), most_bytes, on_unfinished
        self._entries, self._drafts = self._root / "entries", self._root / "drafts"

    def check(self) -> None:
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"it cannot be made a folder: {error.strerror}") from error
        with contextlib.suppress(OSError, Refused), self._ledger():  # one that is read-only still serves
            self._sweep()

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        return [_touch(self._path(key)) for key in keys]

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [_read(self._path(key)) for key in keys]

    def write(self, key: bytes, header: bytes, body: Body) -> None:
        """There is no `fsync`. An entry that a power cut has damaged fails its checksum."""
        path = self._path(key)
        try:
            with self._draft(len(header) + len(body)) as file:
                file.write(header)
                file.write(body)
                file.flush()
                for folder in (self._entries, path.parent):
                    folder.mkdir(0o700, exist_ok=True)
                os.replace(file.name, path)
        except OSError as error:
            raise Refused(error.strerror or repr(error)) from error

    def delete(self, keys: Sequence[bytes]) -> None:
        try:
            for key in keys:
                self._path(key).unlink(missing_ok=True)
        except OSError as error:
            raise Refused(error.strerror or repr(error)) from error

    def close(self) -> None:
        pass

    def _path(self, key: bytes) -> Path:
        return self._entries / key[:1].hex() / key.hex()

    @contextlib.contextmanager
    def _draft(self, size: int) -> Iterator[BinaryIO]:
        """A file with its room booked. It is locked for as long as its writer lives."""
        path = self._drafts / f"{secrets.token_hex(16)}.draft"
        with contextlib.ExitStack() as stack:
            with self._ledger() as ledger:
                self._sweep()
                self._book(ledger, _in_pages(size))
                file = stack.enter_context(open(path, "xb", opener=_open_privately))
                stack.callback(path.unlink, missing_ok=True)
                fcntl.flock(file, fcntl.LOCK_EX)
                file.truncate(size)
            yield file

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        """Its descriptor, locked. The folder may have been deleted since the last call."""
        for folder in (self._root, self._drafts):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        ledger = _open_privately(self._root / "foveal.ledger", os.O_RDWR | os.O_CREAT)
        try:
            deadline = time.monotonic() + _LOCK_SECONDS
            while not _try_to_lock(ledger):
                if time.monotonic() > deadline:
                    raise Refused(f"another writer has held its ledger for {_LOCK_SECONDS} s")
                time.sleep(0.001)
            yield ledger
        finally:
            os.close(ledger)

    def _book(self, ledger: int, size: int) -> None:
        if size > self._most_bytes:
            raise Refused(f"an entry of {size} bytes is above --store-max-gb")
        count = os.pread(ledger, 20, 0)
        used = int(count) if len(count) == 20 and count.isdigit() else self._evict(self._most_bytes - size)
        if used + size > self._most_bytes:
            used = self._evict(int(self._most_bytes * _KEPT_SHARE) - size)
        if used + size > self._most_bytes:
            raise Refused("the writes in progress fill --store-max-gb")
        os.pwrite(ledger, b"%020d" % (used + size), 0)

    def _evict(self, most_bytes: int) -> int:
        """Returns the bytes that are left. Drafts are counted first, since they turn into entries."""
        used = sum(size for _, size, _ in _files(self._drafts, _DRAFT))
        entries = [file for shard in self._entries.glob("??/") for file in _files(shard, _ENTRY)]
        used += sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used <= most_bytes:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return used

    def _sweep(self) -> None:
        """Delete the drafts of writers that have died."""
        swept = 0
        for _, _, path in _files(self._drafts, _DRAFT):
            with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
                if _try_to_lock(file.fileno()):
                    os.unlink(path)
                    swept += 1
        if swept:
            self._on_unfinished(swept)


def _files(folder: Path, name: re.Pattern[str]) -> Iterator[tuple[int, int, str]]:
    """Each one's last use, its room and its path."""
    with os.scandir(folder) as listing:
        for file in listing:
            with contextlib.suppress(FileNotFoundError):
                if name.fullmatch(file.name):
                    yield file.stat().st_mtime_ns, _in_pages(file.stat().st_size), file.path


def _in_pages(size: int) -> int:
    return size + -size % _PAGE_BYTES


def _touch(path: Path) -> bool:
    try:
        os.utime(path)
    except OSError:  # absent, or read-only
        return os.path.isfile(path)
    return True


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes() if _touch(path) else None
    return None


def _open_privately(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
